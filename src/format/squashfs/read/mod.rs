//! Reads SquashFS lazily.
