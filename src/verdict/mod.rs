//! Whether an image's CUDA code runs on a driver and a GPU, and why.
