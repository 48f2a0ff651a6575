//! The kernel's calls that more than one module needs, and every `unsafe` block, each behind a safe function.

pub mod child;
pub mod detach;
pub mod driver;
pub mod file;
mod linking;
pub mod memory;
pub mod mount;
pub mod namespace;
pub mod process;
pub mod root;
pub mod socket;
