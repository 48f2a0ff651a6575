//! `gpurun check` and the gate before exec, on small images with real and made-up kernel code.

mod damage;
mod examples;
mod frameworks;
mod gate;
mod launch;
mod output;
mod programs;
mod root;
mod toolkits;
