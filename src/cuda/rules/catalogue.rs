//! The tables in `data/`. A new release, branch or GPU needs a line there and no code.

use std::sync::LazyLock;

use super::driver::DriverVersion;
use crate::format::fatbin::Version;

pub struct Release {
    pub version: Version,
    pub first_driver: DriverVersion,
    pub ptx: Version,
    /// The oldest driver of minor-version compatibility.
    pub runs_from: Option<DriverVersion>,
    pub compat_branches: Vec<u32>,
}

pub struct Generation {
    pub capability: Version,
    pub name: &'static str,
    pub first_toolkit: Version,
    pub last_toolkit: Option<Version>,
    pub first_branch: Option<u32>,
    pub last_branch: Option<u32>,
}

/// The lines of an embedded table. A test reads each table, so a wrong line cannot be shipped.
pub fn rows<const COLUMNS: usize>(table: &'static str) -> impl Iterator<Item = [&'static str; COLUMNS]> {
    let lines = table.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.split('\t').collect::<Vec<_>>().try_into().expect("a line has every column"))
}

pub fn version(text: &str) -> Version {
    Version::leading(text).expect("a version is major.minor")
}

/// Oldest first.
pub static RELEASES: LazyLock<Vec<Release>> = LazyLock::new(|| {
    let release = |[release, first_driver, ptx, runs_from, compat]: [&str; 5]| Release {
        version: version(release),
        first_driver: first_driver.parse().expect("a release has a first driver"),
        ptx: version(ptx),
        runs_from: runs_from.parse().ok(),
        compat_branches: compat.split(',').flat_map(str::parse).collect(),
    };
    rows(include_str!("data/toolkits.tsv")).map(release).collect()
});

pub static GENERATIONS: LazyLock<Vec<Generation>> = LazyLock::new(|| {
    let generation = |[capability, name, first, last, first_branch, last_branch]: [&'static str; 6]| Generation {
        capability: version(capability),
        name,
        first_toolkit: version(first),
        last_toolkit: Version::leading(last),
        first_branch: first_branch.parse().ok(),
        last_branch: last_branch.parse().ok(),
    };
    rows(include_str!("data/generations.tsv")).map(generation).collect()
});

pub fn newest_release() -> &'static Release {
    &RELEASES[RELEASES.len() - 1]
}

pub fn release(version: Version) -> Option<&'static Release> {
    RELEASES.iter().find(|release| release.version == version)
}

/// The first release that writes this PTX.
pub fn release_of_ptx(isa: Version) -> Option<&'static Release> {
    RELEASES.iter().find(|release| release.ptx >= isa)
}

/// The oldest driver on which a toolkit runs at all.
pub fn oldest_driver(toolkit: Version) -> Option<&'static DriverVersion> {
    let own = release(toolkit).map(|release| &release.first_driver);
    let same_major = RELEASES.iter().filter(|release| release.version.major == toolkit.major);
    same_major.filter_map(|release| release.runs_from.as_ref()).chain(own).min()
}

pub fn generation(capability: Version) -> Option<&'static Generation> {
    GENERATIONS.iter().find(|generation| generation.capability == capability)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_and_generations_are_in_order() {
        for pair in RELEASES.windows(2) {
            let [older, newer] = pair else { unreachable!() };
            assert!(older.version < newer.version && older.first_driver < newer.first_driver, "{}", newer.version);
            assert!(older.ptx <= newer.ptx && newer.runs_from.is_some() == (newer.version.major >= 11));
        }
        assert!(GENERATIONS.is_sorted_by_key(|generation| generation.capability));
    }

    #[test]
    fn minor_version_compatibility_starts_with_cuda_11() {
        let cases = [("10.2", "440.33"), ("11.0", "450.36.06"), ("11.8", "450.80.02"), ("13.9", "580.65.06")];
        for (toolkit, driver) in cases {
            assert_eq!(oldest_driver(version(toolkit)).unwrap().to_string(), driver);
        }
        assert!(oldest_driver(version("14.0")).is_none());
    }
}
