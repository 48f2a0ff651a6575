//! One change to the container's file tree.

use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub source: Source,
    /// An absolute path in the container. Links in it resolve there, and a missing one is created.
    pub target: PathBuf,
    /// Why it is there, for `--dry-run`: "home directory", "hook infiniband".
    pub reason: String,
    /// A failure gives a warning and the job still runs.
    pub is_optional: bool,
    /// If the target is itself a link, the link is covered and what it leads to is left alone.
    pub covers_link: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A host file or directory, with the mounts below it. The path is absolute, and in a plan free of links.
    Host { path: PathBuf, access: Access },
    /// An empty, writable directory in memory.
    Memory { mode: u32 },
    /// A writable directory in memory that still shows the entries that were there.
    Throwaway,
    /// A generated file.
    Content { bytes: Vec<u8>, mode: u32 },
    /// A symbolic link. Its target must lie directly in an earlier `Memory` mount.
    Symlink { to: PathBuf },
    /// A directory of the plan's data image number `index`.
    Data { index: usize, directory: PathBuf, access: Access },
    /// A new instance of one of the kernel's own file systems.
    Kernel(KernelFileSystem),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelFileSystem {
    Proc,
    Terminals,
    MessageQueues,
    /// A private `/dev/shm` that the ranks of a step have in common.
    SharedMemory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    ReadOnly,
    ReadWrite,
}

impl Access {
    pub fn of(is_read_only: bool) -> Access {
        if is_read_only { Access::ReadOnly } else { Access::ReadWrite }
    }
}

impl Mount {
    pub fn new(source: Source, target: impl Into<PathBuf>, reason: impl Into<String>) -> Mount {
        Mount { source, target: target.into(), reason: reason.into(), is_optional: false, covers_link: false }
    }

    pub fn bind(
        path: impl Into<PathBuf>,
        target: impl Into<PathBuf>,
        access: Access,
        reason: impl Into<String>,
    ) -> Mount {
        Mount::new(Source::Host { path: path.into(), access }, target, reason)
    }

    pub fn generated(bytes: impl Into<Vec<u8>>, target: impl Into<PathBuf>, reason: &str) -> Mount {
        Mount::new(Source::Content { bytes: bytes.into(), mode: 0o644 }, target, reason)
    }

    pub fn optional(self) -> Mount {
        Mount { is_optional: true, ..self }
    }
}
