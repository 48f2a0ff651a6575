//! Memory that the image server takes from the kernel and gives back.
