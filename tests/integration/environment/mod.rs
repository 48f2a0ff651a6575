//! Tests: environment.
