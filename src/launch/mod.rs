//! Applies a plan and becomes the command.
