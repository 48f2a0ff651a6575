//! What an image reveals about its CUDA code.
