//! Whether an image runs on a driver and a GPU, and why. [`judge`] is a pure function of the image's facts.

mod catalogue;
mod driver;
pub mod gate;
mod gpu;
mod reason;
mod rules;

pub use self::driver::{DriverVersion, Offer};
pub use self::gpu::{Brand, Gpu, Unclear};
pub use self::reason::{Cause, Reason, Severity, Verdict};
pub use self::rules::{Judgement, Target, judge};
