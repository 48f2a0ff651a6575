//! The inside of the `gpurun` binary. It is a library for the sake of tests and fuzz targets, and has no stable API.
//!
//! A launch flows one way: `cli -> request -> image -> host -> verdict -> plan -> launch`.
#![doc(hidden)]

pub mod cli;
pub mod commands;
pub mod definition;
pub mod environment;
pub mod format;
pub mod host;
pub mod image;
pub mod launch;
pub mod message;
pub mod overlay;
pub mod plan;
pub mod request;
pub mod serve;
pub mod shell;
pub mod store;
#[allow(unsafe_code)]
pub mod sys;
pub mod verdict;
