//! Tests: launch.
