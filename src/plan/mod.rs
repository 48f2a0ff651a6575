//! What a launch will mount, set and execute, as data.

pub mod gpu;
pub mod mount;
