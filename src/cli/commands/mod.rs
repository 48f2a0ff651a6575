//! One file per verb: its arguments, and the stages that it calls. Each `run` returns the exit status.

pub mod build;
pub mod cache;
pub mod check;
pub mod doctor;
pub mod generate;
pub mod inspect;
pub mod instance;
pub mod launch;
pub mod overlay;
pub mod pull;
pub mod registry;
pub mod run_help;
