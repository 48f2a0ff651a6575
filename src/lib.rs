//! The inside of the `gpurun` binary. It is a library for the sake of tests and fuzz targets, and has no stable API.
//!
//! A launch flows one way: `cli -> request -> image -> host -> verdict -> plan -> launch`.
#![doc(hidden)]

pub mod build;
pub mod cache;
pub mod cli;
pub mod cuda;
pub mod format;
pub mod host;
pub mod image;
pub mod launch;
pub mod plan;
pub mod pull;
pub mod report;
pub mod request;
pub mod serve;
pub mod shell;
#[allow(unsafe_code)]
pub mod sys;
