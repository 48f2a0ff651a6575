//! Everything that gpurun keeps to save time: its folders, their versions, and the rules by which they are emptied.
//!
//! ```text
//! CACHE/v1/                      `images`, and their layers
//! CACHE/v1/answers/              `answers`
//! CACHE/v1/builds/               `builds`
//! CACHE/learnt/profiles/         `profiles`
//! CACHE/learnt/cuda/             `decisions`
//! NODE/gpurun-UID/blocks/        `blocks`
//! NODE/gpurun-UID/extracted-1/   `extracted`
//! ```

pub mod answers;
pub mod atomic_file;
pub mod blocks;
pub mod builds;
mod census;
pub mod decisions;
mod eviction;
pub mod extracted;
pub mod folders;
pub mod images;
pub mod inventory;
mod lock;
pub mod profiles;
