//! The SquashFS reader and the image server.

mod reader;
mod sample;
