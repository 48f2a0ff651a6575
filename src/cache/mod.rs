//! Everything that gpurun keeps to save time: its folders, their versions, and the rules by which they are emptied.

pub mod atomic_file;
pub mod blocks;
pub mod eviction;
pub mod images;
pub mod inventory;
pub mod lock;
