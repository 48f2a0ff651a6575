//! Reads ext2, ext3 and ext4.

use super::fields::Fields;

/// The size of the file system that begins with `start`, if it is of this family.
pub fn declared_size(start: &[u8]) -> Option<u64> {
    (start.u16_at(1080) == 0xef53 && start.u32_at(1048) <= 6)
        .then(|| u64::from(start.u32_at(1028)) << (10 + start.u32_at(1048)))
}
