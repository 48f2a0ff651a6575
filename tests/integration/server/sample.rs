//! A tree with everything that SquashFS can hold, and mksquashfs to pack it.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

/// Seeded bytes. They compress when `alphabet` is small, and do not when it is 256.
pub fn bytes(seed: u64, length: usize, alphabet: u64) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut bytes = Vec::with_capacity(length + 8);
    while bytes.len() < length {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&(state & ((alphabet - 1) * 0x0101_0101_0101_0101)).to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

pub fn write_tree(root: &Path) {
    for folder in ["empty", "deep/er/still", "huge"] {
        fs::create_dir_all(root.join(folder)).unwrap();
    }
    for size in [0, 1, 4095, 4096, 4097, 131_071, 131_072, 131_073] {
        fs::write(root.join(format!("size-{size}")), bytes(size as u64, size, 4)).unwrap();
    }
    fs::write(root.join("long"), bytes(1, 4000, 16).repeat(300)).unwrap();
    fs::write(root.join("noise"), bytes(2, 140_000, 256)).unwrap();
    fs::write(root.join("noise-again"), bytes(2, 140_000, 256)).unwrap();
    // Calls to one address, which xz's x86 filter makes alike.
    let calls = (0..20_000).flat_map(|index: i32| [&[0xe8][..], &(-5 * index).to_le_bytes()].concat());
    fs::write(root.join("code"), calls.collect::<Vec<u8>>()).unwrap();
    let sparse = File::create(root.join("sparse")).unwrap();
    sparse.write_all_at(b"island", 2_200_000).unwrap();
    sparse.set_len(3_300_000).unwrap();
    for index in 0..1500 {
        fs::write(root.join(format!("huge/entry-with-a-long-name-{index}")), index.to_string()).unwrap();
    }
    fs::write(root.join(OsStr::from_bytes(b"latin-\xe9\xff")), "not UTF-8").unwrap();
    fs::write(root.join("n".repeat(255)), "the longest name").unwrap();
    fs::hard_link(root.join("size-4097"), root.join("deep/er/hard")).unwrap();
    symlink("../size-1", root.join("deep/link")).unwrap();
    symlink("x/".repeat(2000), root.join("far")).unwrap();
    nix::unistd::mkfifo(&root.join("fifo"), nix::sys::stat::Mode::from_bits_truncate(0o644)).unwrap();
    fs::set_permissions(root.join("size-1"), Permissions::from_mode(0o4755)).unwrap();
    for (name, own) in [("long", "a"), ("noise", "b"), ("deep", "c")] {
        xattr::set(root.join(name), "user.own", own.as_bytes()).unwrap();
        xattr::set(root.join(name), "user.shared", &[b'v'; 300]).unwrap();
    }
}

pub fn mksquashfs(tree: &Path, image: &Path, options: &[&str]) {
    let mut command = Command::new("mksquashfs");
    let output = command.args([tree, image]).args(["-noappend", "-quiet", "-no-progress"]).args(options).output();
    let output = output.expect("mksquashfs is installed");
    assert!(output.status.success(), "mksquashfs {options:?}: {}", String::from_utf8_lossy(&output.stderr));
}
