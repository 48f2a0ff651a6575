//! Tests: overlay.
