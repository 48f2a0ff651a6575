//! The Python frameworks, each known by its files in a folder of packages.

use std::path::{Path, PathBuf};

use super::files::{Files, Found, name_of, nearness};
use super::loader::Search;
use super::programs::{Binary, Closure};
use super::{CompilerKind, Consumer, ConsumerKind, Depth, Inspector, MissingLibrary, Remark, Toolkit, libraries};
use crate::format::fatbin::Version;

/// One framework's build for CUDA.
#[derive(Clone, Debug)]
pub struct Installation {
    name: &'static str,
    pub packages: PathBuf,
    evidence: PathBuf,
    /// What it says that it was built for.
    label: Option<Toolkit>,
    /// The libraries that hold its kernels. They need not all exist.
    libraries: Vec<PathBuf>,
    /// The compilers that it uses, and the one that it cannot do without.
    compilers: &'static [CompilerKind],
    relies_on: Option<CompilerKind>,
    /// The extra with which pip installs its CUDA libraries, if they are not part of it.
    extra: Option<&'static str>,
}

/// The frameworks in one folder, and remarks on those that were built without CUDA.
pub fn find(files: &Files, packages: &Path, remarks: &mut Vec<Remark>) -> Vec<Installation> {
    let names = files.names(packages);
    let folder = Packages { files, path: packages, names: &names };
    [folder.pytorch(remarks), folder.jax(), folder.tensorflow(remarks), folder.cupy()].into_iter().flatten().collect()
}

struct Packages<'a> {
    files: &'a Files<'a>,
    path: &'a Path,
    names: &'a [String],
}

impl Packages<'_> {
    fn has(&self, name: &str) -> bool {
        self.names.iter().any(|known| known == name)
    }

    fn installation(&self, name: &'static str, evidence: PathBuf, libraries: &[&str]) -> Installation {
        let libraries = libraries.iter().map(|library| self.path.join(library)).collect();
        let packages = self.path.to_owned();
        Installation { name, packages, evidence, label: None, libraries, compilers: &[], relies_on: None, extra: None }
    }

    /// The first name that starts with `prefix` and has `marker` before a release: `cuda12`, `cuda117`, `cuda12x`.
    fn label_in_names(&self, prefix: &str, marker: &str) -> Option<Toolkit> {
        self.names.iter().filter(|name| name.starts_with(prefix)).find_map(|name| {
            let digits = name.split_once(marker)?.1.split(|character: char| !character.is_ascii_digit()).next()?;
            let (number, evidence) = (digits.parse::<u8>().ok()?.into(), self.path.join(name));
            Some(match number {
                ..80 => Toolkit { major: number, minor: None, evidence },
                _ => Toolkit::new(Version::from_tenths(number), evidence),
            })
        })
    }

    fn pytorch(&self, remarks: &mut Vec<Remark>) -> Option<Installation> {
        let evidence = self.path.join("torch/version.py");
        let libraries =
            ["torch/lib/libtorch_cuda.so", "torch/lib/libtorch_cuda_cu.so", "torch/lib/libtorch_cuda_cpp.so"];
        let from_name = self.label_in_names("torch-", "+cu");
        let text = self.has("torch").then(|| self.files.text(&evidence)).flatten();
        let is_cuda_line = |line: &&str| line.split([':', '=']).next().is_some_and(|name| name.trim() == "cuda");
        let line = text.as_deref().and_then(|text| text.lines().find(is_cuda_line));
        let label = line.and_then(quoted_version).map(|version| Toolkit::new(version, &evidence)).or(from_name);
        let evidence = match &label {
            Some(label) => label.evidence.clone(),
            None if line.is_some() => return built_without_cuda("PyTorch", evidence, remarks),
            None => self.files.file(self.path.join(libraries[0]))?.path,
        };
        let compilers = &[CompilerKind::Nvrtc, CompilerKind::Ptxas];
        Some(Installation { label, compilers, ..self.installation("PyTorch", evidence, &libraries) })
    }

    fn jax(&self) -> Option<Installation> {
        let plugins = || self.has("jax_plugins").then(|| self.files.names(self.path.join("jax_plugins")));
        let label = (self.label_in_names("jax_cuda", "_cuda").or_else(|| self.label_in_names("jaxlib-", "+cuda")))
            .or_else(|| {
                let path = self.path.join("jax_plugins");
                Packages { path: &path, names: &plugins()?, ..*self }.label_in_names("xla_cuda", "_cuda")
            })?;
        let plugin = format!("jax_plugins/xla_cuda{}/xla_cuda_plugin.so", label.major);
        let library = if name_of(&label.evidence).starts_with("jaxlib") { "jaxlib/xla_extension.so" } else { &plugin };
        let found = self.installation("JAX", label.evidence.clone(), &[library]);
        let (compilers, relies_on) = (&[CompilerKind::Ptxas], Some(CompilerKind::Ptxas));
        Some(Installation { label: Some(label), compilers, relies_on, extra: Some("jax[cuda]"), ..found })
    }

    fn tensorflow(&self, remarks: &mut Vec<Remark>) -> Option<Installation> {
        let evidence = self.path.join("tensorflow/python/platform/build_info.py");
        let text = self.has("tensorflow").then(|| self.files.text(&evidence))??;
        let value =
            |key: &str| text.split_once(key).and_then(|(_, rest)| rest.get(1..)?.split([')', '}', '\n']).next());
        let is_true = |value: &str| value.trim_start_matches([',', ':', '=', ' ']).starts_with("True");
        let version = value("cuda_version").and_then(quoted_version);
        if !value("is_cuda_build").map_or(version.is_some(), is_true) {
            return built_without_cuda("TensorFlow", evidence, remarks);
        }
        let label = version.map(|version| Toolkit::new(version, &evidence));
        let libraries = ["tensorflow/libtensorflow_cc.so.2", "tensorflow/python/_pywrap_tensorflow_internal.so"];
        let found = self.installation("TensorFlow", evidence, &libraries);
        Some(Installation { label, compilers: &[CompilerKind::Ptxas], extra: Some("tensorflow[and-cuda]"), ..found })
    }

    fn cupy(&self) -> Option<Installation> {
        let label = self.label_in_names("cupy_cuda", "_cuda");
        let evidence = match &label {
            Some(label) => label.evidence.clone(),
            None => self.has("cupy").then(|| self.files.folder(self.path.join("cupy_backends/cuda")))??.path,
        };
        let (compilers, relies_on) = (&[CompilerKind::Nvrtc], Some(CompilerKind::Nvrtc));
        Some(Installation { label, compilers, relies_on, ..self.installation("CuPy", evidence, &[]) })
    }
}

fn built_without_cuda(name: &str, file: PathBuf, remarks: &mut Vec<Remark>) -> Option<Installation> {
    remarks.push(Remark { file, text: format!("{name} was built without CUDA") });
    None
}

fn quoted_version(text: &str) -> Option<Version> {
    Version::leading(text.split(['\'', '"']).nth(1)?)
}

impl Installation {
    /// The environment that the packages belong to: `PREFIX` for `PREFIX/lib/python3.12/site-packages`.
    fn prefix(&self) -> &Path {
        self.packages.ancestors().nth(3).filter(|prefix| prefix.parent().is_some()).unwrap_or(&self.packages)
    }

    pub fn examine(&self, inspector: &Inspector) -> Consumer {
        let Inspector { files, depth, .. } = inspector;
        let consumer = Consumer {
            kind: ConsumerKind::Framework,
            name: self.name.into(),
            file: self.evidence.clone(),
            ..Consumer::default()
        };
        let mut closure =
            Closure::new(inspector, Consumer { has_runtime: true, relies_on: self.relies_on, ..consumer });
        let mut is_real = false;
        for file in self.libraries.iter().filter_map(|path| files.file(path)).filter(|it| it.attributes.size > 0) {
            is_real = true;
            if *depth != Depth::Full && inspector.gpus.is_empty() {
                break;
            }
            match files.contents(&file).and_then(|contents| Binary::open(&file.path, contents)) {
                Some(binary) => closure.add(&file.path, &binary, &Search::default()),
                None => closure.consumer.damage.push(Remark { file: file.path, text: "it is no ELF file".into() }),
            }
        }
        closure.follow();
        let mut consumer = closure.consumer;
        let runtime = inspector.nearest_toolkit(&self.packages, self.label.as_ref().map(|label| label.major));
        if let Some(extra) = self.extra.filter(|_| is_real && runtime.is_none() && consumer.missing.is_empty()) {
            let soname = format!("libcudart, which `pip install '{extra}'` brings");
            consumer.missing.push(MissingLibrary { soname, needed_by: self.evidence.clone(), found_at: None });
        }
        // A full label beats a runtime from another installation, which the framework may never load.
        let is_own = |runtime: &Toolkit| runtime.evidence.starts_with(self.prefix()) && runtime.minor.is_some();
        let label = self.label.clone();
        consumer.toolkit = (consumer.toolkit.take().filter(|linked| linked.minor.is_some()))
            .or_else(|| runtime.clone().filter(is_own))
            .or_else(|| label.clone().filter(|label| label.minor.is_some()))
            .or(runtime)
            .or(label);
        if *depth == Depth::Full {
            self.add_compilers(inspector, &mut consumer, is_real);
        }
        consumer
    }

    fn add_compilers(&self, inspector: &Inspector, consumer: &mut Consumer, is_real: bool) {
        for &kind in self.compilers {
            if consumer.compilers.iter().all(|compiler| compiler.kind != kind) {
                let candidates = self.compiler_files(inspector, kind, consumer.toolkit.as_ref());
                let labels = inspector.labels();
                consumer
                    .compilers
                    .extend(candidates.iter().filter_map(|file| labels.compiler(kind, file, Depth::Full)));
                let is_installed = is_real || inspector.files.folder(self.packages.join("cupy_backends")).is_some();
                if candidates.is_empty() && is_installed && self.relies_on == Some(kind) && kind == CompilerKind::Nvrtc
                {
                    let needed_by = self.evidence.clone();
                    consumer.missing.push(MissingLibrary { soname: "libnvrtc".into(), needed_by, found_at: None });
                }
            }
        }
    }

    /// The compilers of this kind in the nearest folder that has any. PyTorch brings its own, and no other uses them.
    fn compiler_files(&self, inspector: &Inspector, kind: CompilerKind, toolkit: Option<&Toolkit>) -> Vec<Found> {
        let is_pytorchs =
            |path: &Path| ["triton", "torch"].iter().any(|name| path.starts_with(self.packages.join(name)));
        let is_same_major = |path: &&PathBuf| {
            let major = libraries::version(name_of(path)).split('.').next().and_then(|major| major.parse().ok());
            toolkit.is_none_or(|toolkit| major == Some(toolkit.major))
        };
        let paths: Vec<&PathBuf> = match kind {
            CompilerKind::Nvrtc => inspector.survey.named(libraries::is_nvrtc).filter(is_same_major).collect(),
            CompilerKind::Ptxas => {
                let is_used = |path: &&PathBuf| is_pytorchs(path) == (self.name == "PyTorch");
                inspector.survey.ptxas.iter().filter(is_used).collect()
            }
        };
        let paths = paths.into_iter().filter(|path| !path.iter().any(|name| name == "stubs"));
        let best = paths.clone().map(|path| nearness(path, &self.packages)).max();
        let nearest = paths.filter(|path| Some(nearness(path, &self.packages)) == best);
        let mut found: Vec<Found> = nearest.filter_map(|path| inspector.files.file(path)).collect();
        found.sort_by(|left, right| left.path.cmp(&right.path));
        found.dedup_by_key(|file| file.node);
        found
    }
}
