//! SquashFS 4.0.

pub mod read;
pub mod write;
