//! The Singularity Image Format.

pub mod write;
