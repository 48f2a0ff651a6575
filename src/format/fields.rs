//! Little-endian fields of an on-disk record.

/// Bytes past the end read as zeros, which is what a field that an older, shorter record lacks stands for.
pub trait Fields {
    fn array_at<const N: usize>(&self, offset: usize) -> [u8; N];

    fn u8_at(&self, offset: usize) -> u8 {
        u8::from_le_bytes(self.array_at(offset))
    }

    fn u16_at(&self, offset: usize) -> u16 {
        u16::from_le_bytes(self.array_at(offset))
    }

    fn u32_at(&self, offset: usize) -> u32 {
        u32::from_le_bytes(self.array_at(offset))
    }

    fn u64_at(&self, offset: usize) -> u64 {
        u64::from_le_bytes(self.array_at(offset))
    }
}

impl Fields for [u8] {
    fn array_at<const N: usize>(&self, offset: usize) -> [u8; N] {
        let rest = self.get(offset..).unwrap_or_default();
        rest.first_chunk().copied().unwrap_or_else(|| {
            let mut field = [0; N];
            field[..rest.len()].copy_from_slice(rest);
            field
        })
    }
}
