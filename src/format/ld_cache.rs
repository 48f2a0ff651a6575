//! The dynamic loader's cache.
