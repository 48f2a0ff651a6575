//! Which files make up the driver.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::{Driver, version_in_name};
use crate::host::libraries::{HostLibraries, Library};
use crate::host::{entries, first_program, search_path};

/// NVIDIA's libraries that have version numbers of their own are told by these.
const OWN_PREFIXES: [&str; 6] =
    ["libcuda.", "libcudadebugger.", "libnvidia-", "libnvcuvid.", "libnvoptix.", "libdxcore."];
/// The vendor-neutral loaders are built against the host's glibc. The rest serve the host's desktop or its runtimes.
const FOREIGN_PREFIXES: [&str; 10] = [
    "libGL.",
    "libEGL.",
    "libGLESv1_CM.",
    "libGLESv2.",
    "libOpenCL.",
    "libglx",
    "libnvidia-gtk",
    "libnvidia-wayland-client",
    "libnvidia-wfb",
    "libnvidia-container",
];
/// Triton links against it at run time, so it comes even where the host has no such link.
const LIBCUDA_LINK: &str = "libcuda.so";
const SYSTEM_PROGRAMS: &str = "/usr/bin";
const MAIN_PROGRAM: &str = "nvidia-smi";
const OTHER_PROGRAMS: [&str; 6] = [
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
];
/// Each lies under `etc` or `share` on the host, and goes where its loader looks in the container.
const VENDOR_FOLDERS: [(&str, &str); 5] = [
    ("/etc", "OpenCL/vendors"),
    ("/usr/share", "vulkan/icd.d"),
    ("/usr/share", "vulkan/implicit_layer.d"),
    ("/usr/share", "glvnd/egl_vendor.d"),
    ("/usr/share", "egl/egl_external_platform.d"),
];
const OPENCL_VENDOR_FILE: &str = "/etc/OpenCL/vendors/nvidia.icd";
const OPENCL_LIBRARY: &str = "libnvidia-opencl.so.1";
const OPTIX_WEIGHTS: &str = "share/nvidia/nvoptix.bin";
/// Before Linux 5.7, the kernel looks for the GPU's firmware in the root of the process that first opens the GPU.
const FIRMWARE_FOLDERS: [&str; 2] = ["lib/firmware/updates/nvidia", "lib/firmware/nvidia"];
/// WSL's libraries only lead to the real ones, which lie here.
const WSL_STORE: &str = "/usr/lib/wsl/drivers";
const SOCKETS: [&str; 2] = ["/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket"];

/// What the driver has besides libraries.
#[derive(Clone, Debug, Default)]
pub struct Parts {
    pub programs: Vec<PathBuf>,
    pub vendor_files: Vec<VendorFile>,
    /// Host paths, each with the path at which the driver looks for it.
    pub data: Vec<(PathBuf, PathBuf)>,
}

/// Tells a vendor-neutral loader which library to open.
#[derive(Clone, Debug)]
pub struct VendorFile {
    pub target: PathBuf,
    pub text: String,
}

/// Lists of names go stale, so every library that carries the driver's version counts.
pub fn libraries(homes: &[&Path], version: Option<&str>, host: &HostLibraries) -> Vec<Library> {
    let mut directories: Vec<PathBuf> = homes.iter().flat_map(|&home| [home.into(), home.join("vdpau")]).collect();
    let home_count = directories.len();
    // Debian spreads the driver over several folders.
    let cached = host.cached(|name| has_prefix(name, &OWN_PREFIXES));
    directories.extend(
        cached.iter().filter_map(|path| path.parent()).collect::<BTreeSet<_>>().into_iter().map(Path::to_owned),
    );

    let mut listed = Vec::new();
    let mut found = BTreeMap::new();
    let mut link_names = BTreeSet::from([LIBCUDA_LINK.into()]);
    for (index, directory) in directories.iter().enumerate() {
        let Some(real) = directory.canonicalize().ok().filter(|real| !listed.contains(real)) else { continue };
        for entry in std::fs::read_dir(&real).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if name.as_encoded_bytes().ends_with(b".so") {
                link_names.insert(name.clone());
            }
            let belongs = match version_in_name(name.as_ref()) {
                Some(named) => Some(named) == version,
                // A link of this kind may lead to another version.
                None => {
                    index < home_count && has_own_numbers(&name) && entry.file_type().is_ok_and(|kind| kind.is_file())
                }
            };
            if belongs && !has_prefix(&name, &FOREIGN_PREFIXES) {
                found.entry(name).or_insert_with(Vec::new).push(entry.path());
            }
        }
        listed.push(real);
    }
    let mut libraries: Vec<Library> =
        found.into_values().filter_map(|paths| paths.into_iter().find_map(open)).collect();
    // Where a copy lies beside the file that has the version in its name, the latter keeps the shared names.
    libraries.sort_by_key(|library| version_in_name(&library.path).is_none());
    let mut taken = Vec::new();
    libraries.retain(|library| {
        let is_new = library.names.iter().all(|name| !taken.contains(name));
        taken.extend(library.names.iter().cloned());
        is_new || version_in_name(&library.path).is_some()
    });
    // Programs link against the public libraries, and some open them by that name. The rest have no SONAME of their own.
    for library in libraries.iter_mut().filter(|library| library.names.len() > 1 || library.has_name("libcuda.so.1")) {
        let stem = library.names[0].to_str().and_then(|name| name.split_once(".so"));
        if let Some(name) = stem.and_then(|(stem, _)| link_names.take(OsStr::new(&format!("{stem}.so")))) {
            library.add_name(name);
        }
    }
    libraries
}

/// A library without a SONAME gets the one that most of the driver's have.
fn open(path: PathBuf) -> Option<Library> {
    let mut library = Library::open(path)?;
    if library.linking.soname.is_none() {
        let (stem, _) = library.names[0].to_str()?.split_once(".so")?;
        library.add_name(format!("{stem}.so.1").into());
    }
    Some(library)
}

fn has_prefix(name: &OsStr, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

fn has_own_numbers(name: &OsStr) -> bool {
    let Some((stem, numbers)) = name.to_str().and_then(|name| name.split_once(".so")) else { return false };
    let is_nvidia = has_prefix(name, &OWN_PREFIXES) || stem.ends_with("_nvidia");
    is_nvidia && name != LIBCUDA_LINK && numbers.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit())
}

impl Driver {
    pub fn parts(&self) -> Parts {
        let shared = self.prefixes.iter().map(|prefix| prefix.join(OPTIX_WEIGHTS));
        let weights = shared.chain([self.directory.join("nvoptix.bin")]).find(|path| path.is_file());
        let in_place = SOCKETS.into_iter().chain([WSL_STORE]).map(PathBuf::from).filter(|path| path.exists());
        let data = weights.map(|weights| (weights, Path::new("/usr").join(OPTIX_WEIGHTS))).into_iter();
        Parts {
            programs: self.programs(),
            vendor_files: self.vendor_files(),
            data: data.chain(self.firmware()).chain(in_place.map(|path| (path.clone(), path))).collect(),
        }
    }

    fn firmware(&self) -> Option<(PathBuf, PathBuf)> {
        let folders = FIRMWARE_FOLDERS.map(|folder| Some(Path::new(folder).join(self.version.as_ref()?)));
        let mut places =
            self.prefixes.iter().flat_map(|prefix| folders.iter().flatten().map(move |it| (prefix.join(it), it)));
        places.find(|(source, _)| source.is_dir()).map(|(source, folder)| (source, Path::new("/").join(folder)))
    }

    /// The copy that was installed with these libraries comes before any on `PATH`.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        first_program(self.program_directories(), name)
            .or_else(|| first_program(search_path("PATH"), name))
            .or_else(|| first_program([SYSTEM_PROGRAMS.into()], name))
    }

    fn program_directories(&self) -> impl Iterator<Item = PathBuf> {
        let own = self.prefixes.iter().filter(|&prefix| prefix != Path::new("/usr") && prefix != Path::new("/"));
        own.map(|prefix| prefix.join("bin")).chain([self.directory.clone()])
    }

    /// `PATH` may be long and on a slow file system, so only `nvidia-smi` is looked for there.
    fn programs(&self) -> Vec<PathBuf> {
        let main = self.find_program(MAIN_PROGRAM);
        let beside = main.as_deref().and_then(Path::parent).map(Path::to_owned);
        let directories: Vec<PathBuf> =
            self.program_directories().chain(beside).chain([SYSTEM_PROGRAMS.into()]).collect();
        let others = OTHER_PROGRAMS.into_iter().filter_map(|name| first_program(directories.iter().cloned(), name));
        main.into_iter().chain(others).collect()
    }

    fn vendor_files(&self) -> Vec<VendorFile> {
        let bases = self.prefixes.iter().flat_map(|prefix| [prefix.join("etc"), prefix.join("share")]);
        let mut files: Vec<VendorFile> = Vec::new();
        for base in bases.filter(|base| base.is_dir()) {
            for (target_base, folder) in VENDOR_FOLDERS {
                for path in entries(base.join(folder)) {
                    let Some(name) = path.file_name().and_then(OsStr::to_str) else { continue };
                    let target = Path::new(target_base).join(folder).join(name);
                    let is_ours = name.contains("nvidia") && !name.contains("i686");
                    if is_ours
                        && files.iter().all(|file| file.target != target)
                        && let Ok(text) = std::fs::read_to_string(&path)
                    {
                        files.push(VendorFile { target, text: self.without_host_paths(&text) });
                    }
                }
            }
        }
        // Nodes that mount the driver from elsewhere have the library but not this file.
        let has_opencl_file = files.iter().any(|file| file.target.starts_with("/etc/OpenCL"));
        if !has_opencl_file && self.library(OPENCL_LIBRARY).is_some() {
            files.push(VendorFile { target: OPENCL_VENDOR_FILE.into(), text: format!("{OPENCL_LIBRARY}\n") });
        }
        files
    }

    /// Some distributions name the library by a path that the container does not have.
    fn without_host_paths(&self, text: &str) -> String {
        let bare_name = |piece: &'_ str| {
            let name = piece.strip_prefix('/')?.rsplit('/').next()?;
            self.library(name.trim_end_matches(['"', '\n'])).map(|_| name.to_owned())
        };
        text.split_inclusive(['"', '\n']).map(|piece| bare_name(piece).unwrap_or_else(|| piece.to_owned())).collect()
    }
}
