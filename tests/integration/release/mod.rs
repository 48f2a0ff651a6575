//! What an administrator installs, and the hosts that it has to work on.

mod hosts;
mod install;
mod packages;
