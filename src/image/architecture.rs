//! Which processor an image is for, by OCI's names.

use std::path::Path;

use crate::format::fields::Fields;
pub use crate::format::oci::native;
use crate::format::tree::{Kind, Tree};

/// OCI's name, the name that Rust and QEMU use, and ELF's number for the little-endian kind.
const KNOWN: [(&str, &str, u16); 8] = [
    ("amd64", "x86_64", 62),
    ("arm64", "aarch64", 183),
    ("386", "i386", 3),
    ("arm", "arm", 40),
    ("ppc64le", "ppc64le", 21),
    ("riscv64", "riscv64", 243),
    ("loong64", "loongarch64", 258),
    // Big-endian: ELF's 22, read the other way round.
    ("s390x", "s390x", 22 << 8),
];

/// OCI's name for an architecture, from that or from the name that `uname -m` prints.
pub fn named(name: &str) -> Option<&'static str> {
    let name = name.to_ascii_lowercase().replace('-', "_").replace("powerpc64", "ppc64le");
    KNOWN.iter().find(|known| known.0 == name || known.1 == name).map(|known| known.0)
}

pub fn of_machine(machine: u16) -> Option<&'static str> {
    KNOWN.iter().find(|known| known.2 == machine).map(|known| known.0)
}

/// The architecture of the tree's shell, or of another program that most images have.
pub fn of_programs(tree: &dyn Tree) -> Option<&'static str> {
    ["/bin/sh", "/usr/bin/env", "/bin/busybox"].into_iter().find_map(|program| {
        let mut header = [0; 20];
        tree.read_at(super::find(tree, Path::new(program), Kind::File).ok()??, 0, &mut header).ok()?;
        of_machine(header.starts_with(b"\x7fELF").then(|| header.u16_at(18))?)
    })
}

/// Whether the processor, or an emulator that the kernel knows, executes such programs.
pub fn runs_here(architecture: &str) -> bool {
    architecture == native()
        || matches!((native(), architecture), ("amd64", "386") | ("arm64", "arm"))
        || is_emulated(architecture)
}

fn is_emulated(architecture: &str) -> bool {
    let Some((_, name, _)) = KNOWN.iter().find(|known| known.0 == architecture) else { return false };
    let entry = std::fs::read_to_string(format!("/proc/sys/fs/binfmt_misc/qemu-{name}")).unwrap_or_default();
    // Only with flag F does the kernel keep the emulator open, so that it is found from inside a container.
    entry.starts_with("enabled") && entry.lines().any(|line| line.starts_with("flags:") && line.contains('F'))
}

/// With the name that `uname -m` prints, where that differs.
pub fn describe(architecture: &str) -> String {
    match KNOWN.iter().find(|known| known.0 == architecture && known.1 != architecture) {
        Some((_, other, _)) => format!("{architecture} ({other})"),
        None => architecture.to_owned(),
    }
}
