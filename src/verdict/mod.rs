//! Whether an image runs on a driver and a GPU, and why.

pub mod gate;
