//! NVIDIA's containers of kernel code.
