//! Every `unsafe` block of gpurun, each behind a safe function.

pub mod detach;
pub mod driver;
mod linking;
pub mod memory;
pub mod mount;
pub mod process;
pub mod root;
pub mod socket;
