//! Whether an image's CUDA code runs on a driver and a GPU: `inspect` gathers the facts, and `rules` judges them.

mod decision_cache;
pub mod inspect;
pub mod job;
pub mod launch_check;
pub mod rules;
pub mod view;
