//! What an image holds of CUDA: who uses it, with which toolkit and kernel code, and which drivers lie about.
//!
//! Nothing is executed, and nothing here fails: what cannot be read becomes a fact too.

mod closure;
mod command;
mod consumers;
mod drivers;
mod effort;
pub mod excerpt;
mod files;
mod kernels;
mod labels;
mod libraries;
mod loader;
mod others;
mod packages;
mod programs;
mod python;
mod script;
mod survey;
mod variables;
mod versions;
mod words;

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

pub use self::consumers::{Inspector, Subject};
pub use self::libraries::is_driver;
use crate::format::fatbin::{Code, Entry, Version};

/// How much is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// The usual places and the first kernels, on one thread and within the `Effort` that a launch can spare.
    Quick,
    Full,
}

#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// What the verdict is about.
    pub consumers: Vec<Consumer>,
    /// OCI's name for the processor that the image is for.
    pub architecture: Option<&'static str>,
    /// Binaries that the job is sure to load and that have no CUDA, each with its processor.
    pub binaries_without_cuda: Vec<(&'static str, PathBuf)>,
    /// Frameworks that were built for no GPU, and software that was built for AMD's.
    pub cpu_builds: Vec<Remark>,
    pub rocm_builds: Vec<Remark>,
    /// Why the job may run other code besides `consumers`.
    pub doubts: Vec<Remark>,
    /// Why it may run other code in their place, so that no failure is sure.
    pub lost_track: Option<Remark>,
    pub absent_imports: Vec<Remark>,
    /// Samples, optional libraries and other environments. Their faults are notes.
    pub minor_consumers: Vec<Consumer>,
    /// Every toolkit that was seen.
    pub toolkits: Vec<Toolkit>,
    pub drivers: Vec<DriverCopy>,
    /// Parts of the image's file system that could not be read.
    pub damage: Vec<Remark>,
    pub remarks: Vec<Remark>,
    /// One compiled program was asked about, so that all the code that will run is known.
    pub is_about_program: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remark {
    pub file: PathBuf,
    pub text: String,
}

/// Something that uses CUDA, with the libraries that it loads.
#[derive(Clone, Debug, Default)]
pub struct Consumer {
    pub kind: ConsumerKind,
    /// `PyTorch`, or a file's name.
    pub name: String,
    pub file: PathBuf,
    /// The job may not use it. If that is so of all consumers, the user may mean any one of them.
    pub is_optional: bool,
    /// Otherwise it is here for a library that it lacks, or for its damage.
    pub uses_cuda: bool,
    /// The processor that it is for, with the binary that shows it.
    pub architecture: Option<(&'static str, PathBuf)>,
    /// What Python imports a package by.
    pub module: Option<String>,
    /// The modules of other consumers, without which it does not work.
    pub requires: Vec<String>,
    pub is_from_conda: bool,
    /// What pip needs in order to bring its libraries.
    pub install: Option<String>,
    pub toolkit: Option<Toolkit>,
    /// It loads a CUDA runtime, whether or not that runtime's version could be read.
    pub has_runtime: bool,
    pub kernels: Vec<Kernels>,
    pub compilers: Vec<Compiler>,
    /// Without this compiler it has no kernels.
    pub relies_on: Option<CompilerKind>,
    pub nvrtc_output: Option<Output>,
    /// From this capability on, it cannot use the PTX of older ones.
    pub ptx_fails_from: Option<Version>,
    pub missing: Vec<MissingLibrary>,
    /// Its files that could not be read.
    pub damage: Vec<Remark>,
    /// Faults that may or may not stop it.
    pub doubts: Vec<Remark>,
}

impl Consumer {
    pub fn has_own_kernels(&self) -> bool {
        self.kernels.iter().any(|kernels| kernels.holder != Holder::Vendor)
    }

    /// The newest PTX in the consumer's own files. Nothing older than the toolkit that brought it can have written it.
    pub fn newest_ptx(&self) -> Option<(Version, &Path)> {
        let own = self.kernels.iter().filter(|kernels| kernels.holder != Holder::Vendor);
        let isas = own.flat_map(|kernels| {
            kernels.containers.keys().flatten().filter_map(|entry| match entry.code {
                Code::Ptx { isa } => Some((isa, kernels.file.as_path())),
                Code::Sass => None,
            })
        });
        isas.max()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ConsumerKind {
    /// Of Python.
    Package,
    #[default]
    Program,
    Library,
    /// An installation for the user's own programs, which are not in the image.
    Toolkit,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Toolkit {
    pub major: u32,
    /// A soname alone does not give it.
    pub minor: Option<u32>,
    pub evidence: PathBuf,
}

impl Toolkit {
    pub fn new(version: Version, evidence: impl Into<PathBuf>) -> Toolkit {
        Toolkit { major: version.major, minor: Some(version.minor), evidence: evidence.into() }
    }

    /// The oldest release that it may be.
    pub fn earliest(&self) -> Version {
        Version::new(self.major, self.minor.unwrap_or(0))
    }

    /// The newest release that it may be.
    pub fn latest(&self) -> Version {
        Version::new(self.major, self.minor.unwrap_or(u32::MAX))
    }
}

impl Display for Toolkit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.minor {
            Some(minor) => write!(formatter, "{}.{minor}", self.major),
            None => write!(formatter, "{}", self.major),
        }
    }
}

/// The kernel code of one file.
#[derive(Clone, Debug, Default)]
pub struct Kernels {
    pub file: PathBuf,
    pub holder: Holder,
    /// How many containers have each set of entries. The entries are sorted.
    pub containers: BTreeMap<Vec<Entry>, usize>,
    /// The entries of the container that the device linker wrote, and by GPU what the driver links in its place.
    pub linked_again: Option<(Vec<Entry>, BTreeMap<Version, Entry>)>,
    /// Reading reached a limit before the end.
    pub is_partial: bool,
    /// Reading stopped once there was machine code for these GPUs. It says nothing of others.
    pub read_for: Option<Vec<Version>>,
    /// The file has no section of kernels that the runtime registers, and may load other code as it sees fit.
    pub is_loose: bool,
    pub compiled_by: Option<Version>,
    pub damage: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Holder {
    #[default]
    Program,
    Library,
    /// One of NVIDIA's libraries, which choose among their containers by GPU.
    Vendor,
}

/// A compiler that is used while the job runs.
#[derive(Clone, Debug)]
pub struct Compiler {
    pub kind: CompilerKind,
    pub toolkit: Toolkit,
}

/// What code fetches from NVRTC. Code that can do both is taken to fetch the cubin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Output {
    Ptx,
    Cubin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CompilerKind {
    Nvrtc,
    Ptxas,
}

#[derive(Clone, Debug)]
pub struct MissingLibrary {
    pub soname: String,
    pub needed_by: PathBuf,
    /// Where the image has it, off the loader's path.
    pub found_at: Option<PathBuf>,
    /// Why the file at `found_at`, which the loader does find, is not the library.
    pub flaw: Option<String>,
    pub need: Need,
    /// It is no library, but a Python package.
    pub is_module: bool,
    /// The hook that may bring it on a node where it applies.
    pub hook: Option<String>,
}

/// How sure it is that the lack of a library stops the job, the least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    SomeCalls,
    /// Only some calls need it, and the job may well make one.
    LikelyCalls,
    /// The job may find it in a way that could not be followed.
    Unsure,
    Always,
}

impl MissingLibrary {
    fn new(soname: &str, needed_by: &Path, need: Need) -> MissingLibrary {
        let (soname, needed_by) = (soname.to_owned(), needed_by.to_owned());
        MissingLibrary { soname, needed_by, found_at: None, flaw: None, need, is_module: false, hook: None }
    }
}

/// A `libcuda` in the image.
#[derive(Clone, Debug)]
pub struct DriverCopy {
    pub kind: DriverKind,
    /// Free of links.
    pub file: PathBuf,
    /// From the file's name.
    pub version: Option<String>,
    /// The files that the loader could take for the driver's, by soname.
    pub libraries: Vec<(String, PathBuf)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DriverKind {
    /// A stub for the linker, or the empty file that a container runtime left behind.
    Stub,
    /// Part of a driver that was installed in the image.
    Stale,
    Compat(Support),
}

/// Where forward-compatibility libraries say that they work.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(default)]
pub struct Support {
    /// From the library's own note, which is the last word.
    #[serde(rename = "driver")]
    pub branches: Option<Vec<u32>>,
    /// NVML's brand codes, from the same note.
    #[serde(rename = "device")]
    pub brands: Option<Vec<u32>>,
    /// The release that `NVIDIA_REQUIRE_CUDA` asks for, and the older branches that it accepts.
    #[serde(skip)]
    pub declared: Option<(Version, Vec<u32>)>,
}
