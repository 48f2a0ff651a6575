//! Sample trees, images of them, and a job that holds still while its server is examined.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use nix::unistd::Pid;

use crate::support::*;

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

/// Packs `root/` of the scratch folder, which starts as busybox, into `image.sqfs`. An earlier image is overwritten.
pub fn pack(scratch: &Scratch, files: &[(&str, &[u8])], options: &[&str]) {
    if !scratch.path("root").exists() {
        scratch.busybox_root("root");
    }
    for (name, content) in files {
        scratch.write(Path::new("root").join(name), content);
    }
    mksquashfs(&scratch.path("root"), &scratch.path("image.sqfs"), options);
    scratch.give("image.sqfs");
}

/// Packs an image whose `/large` has this many MiB, and returns them. They compress, and no two blocks are alike.
pub fn pack_large(scratch: &Scratch, seed: u64, mebibytes: u64) -> Vec<u8> {
    let blocks: Vec<_> = (0..mebibytes * 8).map(|block| bytes(seed << 32 | block, 4096, 256).repeat(32)).collect();
    let content = blocks.concat();
    pack(scratch, &[("large", &content)], &["-Xcompression-level", "1"]);
    content
}

/// A job that runs a script in `image.sqfs`, which may call `pause` once to wait for [`Paused::resume`].
pub struct Paused<'a> {
    scratch: &'a Scratch,
    pub job: Running,
    pub server: Pid,
}

impl Paused<'_> {
    pub fn start<'a>(scratch: &'a Scratch, launcher: &str, script: &str) -> Paused<'a> {
        let script = format!("pause() {{ echo paused; read -r _ <gate; }}; {script}");
        let launch = format!("rm -f gate; mkfifo gate; {launcher} image.sqfs sh -c \"$1\"");
        let mut job = scratch.bash(launch).arg(script).spawn();
        job.wait_for("paused\n");
        let all = scratch.gpurun_processes();
        // A server's only child is its watcher.
        let is_watcher = |pid: &Pid| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            all.iter().any(|parent| status.contains(&format!("PPid:\t{parent}\n")))
        };
        let [server] = Vec::from_iter(all.iter().copied().filter(|pid| !is_watcher(pid)))[..] else {
            panic!("there is not exactly one server")
        };
        Paused { scratch, job, server }
    }

    /// A field of one of the server's files in `/proc`.
    pub fn field(&self, file: &str, name: &str) -> String {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.server)).unwrap();
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap().trim().trim_end_matches(" kB").to_owned()
    }

    /// What the server has written, to the kernel and to its caches.
    pub fn mebibytes_written(&self) -> u64 {
        self.field("io", "wchar").parse::<u64>().unwrap() >> 20
    }

    /// Lets the job end, and sees the server go.
    pub fn resume(self) -> Outcome {
        fs::write(self.scratch.path("gate"), "\n").unwrap();
        let outcome = self.job.wait();
        wait_for_no_server(self.scratch);
        outcome
    }
}

pub fn wait_for_no_server(scratch: &Scratch) {
    wait_until("the server has ended", || scratch.gpurun_processes().is_empty());
}
