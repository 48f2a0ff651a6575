//! The launcher: what the command inherits, what it sees, and what it is told when a launch cannot work.

mod command_line;
mod configuration;
mod fakeroot;
mod instances;
mod manual;
mod mounts;
mod pid;
mod process;
mod ranks;
mod stages;
