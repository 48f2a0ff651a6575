//! Calls into the NVIDIA driver's libraries.
