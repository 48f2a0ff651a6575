//! An interpreter for the shell scripts that set up an image's environment.
