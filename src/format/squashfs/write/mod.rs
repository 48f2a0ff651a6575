//! Writes SquashFS.
