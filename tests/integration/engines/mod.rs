//! Workflow engines that believe they are calling Singularity.

mod command_lines;
mod real;
