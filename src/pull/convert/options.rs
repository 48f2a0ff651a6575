//! The choices of a conversion.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;

use crate::format::squashfs::write::{Compression, Packing};
use crate::report::{self, message};

/// Options of mksquashfs that would change which files an image has.
const FILTERS: [&str; 7] = ["-e", "-ef", "-p", "-pf", "-action", "-action-file", "-exclude-file"];

/// How an image is to be written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Conversion {
    pub packing: Packing,
    /// Gives the owner read and write access to everything.
    pub fixes_permissions: bool,
    /// One for each usable CPU, unless given. It does not change the bytes.
    pub threads: Option<NonZeroUsize>,
    /// The file will be read once and dropped, so any packing will do.
    pub is_brief: bool,
    /// A folder is packed as it is, as a partition to bind and not to run.
    pub is_data: bool,
}

impl Conversion {
    pub fn new(compression: Option<Compression>) -> Conversion {
        Conversion { packing: compression.map(Packing::new).unwrap_or_default(), ..Conversion::default() }
    }

    /// Whether it gives the bytes that the cache holds.
    pub fn is_default(self) -> bool {
        Conversion { threads: None, ..self } == Conversion::default()
    }

    /// Takes what `--mksquashfs-args` says about the packing. Its other options only tune mksquashfs.
    pub fn apply_mksquashfs_options(&mut self, text: &str) -> Result<()> {
        let (mut words, mut level) = (text.split_whitespace(), None);
        while let Some(option) = words.next() {
            let mut value = || words.next().with_context(|| format!("--mksquashfs-args: {option} needs a value"));
            let wrong = |wanted: &str| anyhow!("--mksquashfs-args: {option} takes {wanted}");
            match option {
                "-comp" => {
                    let compression = Compression::from_str(value()?, true).map_err(|_| wrong("gzip, zstd or lz4"))?;
                    self.packing = Packing { block_size: self.packing.block_size, ..Packing::new(compression) };
                }
                "-Xcompression-level" => level = Some(value()?.parse().map_err(|_| wrong("a number"))?),
                "-b" => {
                    self.packing.block_size = block_size(value()?).ok_or_else(|| wrong("4K, 8K and so on up to 1M"))?
                }
                "-processors" => self.threads = Some(value()?.parse().map_err(|_| wrong("a number above 0"))?),
                _ if FILTERS.contains(&option) => {
                    bail!(
                        message!("--mksquashfs-args: gpurun has no {option}")
                            .hint("build a sandbox, change it, and build from that")
                    )
                }
                _ if option.starts_with('-') => {
                    report::warning(format_args!("--mksquashfs-args: {option} has no effect"))
                }
                _ => {}
            }
        }
        self.packing.level = level.unwrap_or(self.packing.level);
        let levels = self.packing.compression.levels();
        ensure!(levels.contains(&self.packing.level), "--mksquashfs-args: the level must be 1 to {}", levels.end());
        Ok(())
    }
}

fn block_size(text: &str) -> Option<u32> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match &text[digits.len()..] {
        "" => 1,
        "k" | "K" => 1 << 10,
        "m" | "M" => 1 << 20,
        _ => return None,
    };
    digits
        .parse::<u32>()
        .ok()?
        .checked_mul(unit)
        .filter(|size| size.is_power_of_two() && (4096..=1 << 20).contains(size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mksquashfs_options_choose_the_packing_or_are_refused_by_name() {
        let parse = |text| {
            let mut conversion = Conversion::default();
            conversion.apply_mksquashfs_options(text).map(|()| conversion).map_err(|error| error.to_string())
        };
        let chosen = parse("-Xcompression-level 19 -b 1M -mem 2G -comp zstd -processors 3").unwrap();
        assert_eq!(chosen.packing, Packing { compression: Compression::Zstd, level: 19, block_size: 1 << 20 });
        assert_eq!(chosen.threads, NonZeroUsize::new(3));
        for (text, fault) in [
            ("-comp xz", "gzip, zstd or lz4"),
            ("-comp", "needs a value"),
            ("-b 3000", "up to 1M"),
            ("-b 2M", "up to 1M"),
            ("-Xcompression-level 19", "1 to 9"),
            ("-e secret", "has no -e"),
        ] {
            assert!(parse(text).unwrap_err().contains(fault), "{text}");
        }
    }
}
