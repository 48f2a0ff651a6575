//! Writes SIF files.
