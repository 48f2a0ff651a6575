//! Builds images from definition files.
