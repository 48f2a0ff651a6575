//! The driver, the choice of GPUs, hooks and `doctor`, on made-up GPU nodes.

mod allocation;
mod cards;
mod doctor;
mod driver;
mod hooks;
mod loader;
pub(crate) mod node;
