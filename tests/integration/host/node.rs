//! A made-up GPU node: device nodes, procfs entries and a driver of tiny libraries, in a private mount namespace.

use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

pub const VERSION: &str = "550.54.15";
pub const MODEL: &str = "NVIDIA A100 80GB PCIe";

/// Ends a test as skipped unless it can make a [`Node`].
macro_rules! require_node {
    () => {
        require!(Root, Part("bash"), Program("cc"))
    };
}
pub(crate) use require_node;

/// Jobs see the scratch folders `dev`, `proc`, `local`, `run` and `sys` as `/dev`, `/proc/driver`, `/usr/local`, `/run`
/// and `/sys`. Tests add to them and remove from them.
pub struct Node {
    pub scratch: Scratch,
}

const PRELUDE: &str = r#"
    cd "$W"
    mount -t tmpfs -o mode=755 none stage
    cp -a /dev/{null,zero,random,urandom,tty,fuse,ptmx,fd,stdin,stdout,stderr} dev/. stage/
    mkdir stage/pts
    mkdir -m 1777 stage/shm
    mount -n --move stage /dev
    mount -n --bind proc /proc/driver
    mount -n --bind local /usr/local
    mount -n --bind run /run
    mount -n --bind sys /sys
"#;

impl Node {
    /// No GPU and no driver. `./load NAME...` says which copy of each library a program gets.
    pub fn bare() -> Node {
        let node = Node { scratch: Scratch::new() };
        for folder in ["stage", "dev", "proc", "local", "run", "sys"] {
            node.scratch.mkdir(folder);
        }
        node.compile("load", "load.c", &[]);
        node
    }

    /// With the driver in `/usr/local/nvidia`.
    pub fn with_gpus(count: u32) -> Node {
        let node = Node::bare();
        node.add_module(VERSION, count);
        node.add_device_nodes(count);
        node.add_driver("local/nvidia/lib64", VERSION);
        node
    }

    pub fn add_module(&self, version: &str, gpus: u32) {
        let line = format!("NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Tue Mar  5 22:23:56 UTC 2024");
        self.scratch.write("proc/nvidia/version", line + "\nGCC version:  gcc version 12.2.0\n");
        // Claims go by the bus address, and tests run side by side.
        let domain = self.scratch.dir().metadata().unwrap().ino();
        for minor in 0..gpus {
            let (bus, uuid) = (format!("{domain:04x}:0{minor}:00.0"), uuid(minor));
            let text =
                format!("Model: \t {MODEL}\nGPU UUID: \t {uuid}\nBus Location: \t {bus}\nDevice Minor: \t {minor}\n");
            self.scratch.write(format!("proc/nvidia/gpus/{bus}/information"), text);
        }
    }

    pub fn add_device_nodes(&self, gpus: u32) {
        for name in (0..gpus).map(|minor| format!("nvidia{minor}")).chain(["nvidiactl".into(), "nvidia-uvm".into()]) {
            self.scratch.write(format!("dev/{name}"), "");
        }
    }

    pub fn add_driver(&self, folder: &str, version: &str) {
        for name in ["libcuda", "libnvidia-ml", "libnvidia-ptxjitcompiler"] {
            let (file, soname) = (format!("{name}.so.{version}"), format!("{name}.so.1"));
            match name {
                "libnvidia-ml" => self.compile(&format!("{folder}/{file}"), "nvml.c", &shared(&soname)),
                _ => self.add_library(&format!("{folder}/{file}"), &soname, "host", &[]),
            }
            self.link(&format!("{folder}/{soname}"), &file);
        }
    }

    /// A library that answers `who`.
    pub fn add_library(&self, path: &str, soname: &str, who: &str, flags: &[String]) {
        self.compile(path, "who.c", &[&shared(soname)[..], &[format!("-DWHO=\"{who}\"")], flags].concat());
    }

    /// Each build is kept, since most tests ask for the same few.
    pub fn compile(&self, path: &str, source: &str, flags: &[String]) {
        let source = repository("tests/integration/host/programs").join(source);
        let key = xxhash_rust::xxh3::xxh3_64(format!("{:?} {flags:?}", std::fs::read(&source).unwrap()).as_bytes());
        let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("stand-in-{key:x}"));
        if !built.exists() {
            let draft = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap().into_temp_path();
            let mut compiler = Command::new("cc");
            compiler.current_dir(self.scratch.dir()).arg("-o").arg(&draft).arg(source).args(flags).arg("-ldl");
            assert!(compiler.status().unwrap().success(), "{compiler:?}");
            draft.persist(&built).unwrap();
        }
        self.scratch.write_executable(path, std::fs::read(built).unwrap());
    }

    pub fn link(&self, path: &str, to: &str) {
        self.scratch.mkdir(Path::new(path).parent().unwrap());
        symlink(to, self.scratch.path(path)).unwrap();
    }

    pub fn remove(&self, path: &str) {
        let path = self.scratch.path(path);
        std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path)).unwrap();
    }

    /// A writable copy of the glibc image's tree, called `root`.
    pub fn add_root(&self) -> PathBuf {
        self.scratch.copy(tool("bash"), "root")
    }

    /// `$GLIBC` is a SIF with glibc and `ldconfig`.
    pub fn bash(&self, script: &str) -> Job<'_> {
        self.bash_after("", script)
    }

    /// Root runs `prelude` once the node is set up.
    pub fn bash_after(&self, prelude: &str, script: &str) -> Job<'_> {
        self.scratch.bash(script).env("GLIBC", tool("bash.sif")).prelude(format!("{PRELUDE}\n{prelude}"))
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> Outcome {
        self.bash(script).run()
    }
}

pub fn uuid(minor: u32) -> String {
    format!("GPU-{minor}f3a11aa-0c2d-4e5f-a1b2-c3d4e5f60718")
}

fn shared(soname: &str) -> [String; 3] {
    ["-shared".into(), "-fPIC".into(), format!("-Wl,-soname,{soname}")]
}
