//! What package managers and builders say about an image's CUDA. Libraries are better evidence than any of it.

use std::path::{Path, PathBuf};

use super::Toolkit;
use super::files::{Files, name_of};
use super::survey::Survey;
use super::variables::Variables;
use crate::format::fatbin::Version;

/// How the names of a component's pip and conda packages start, with `_` for `-`. The first is the best evidence.
pub const RUNTIME: &[&str] = &["nvidia_cuda_runtime", "cuda_cudart", "cudatoolkit"];
pub const NVRTC: &[&str] = &["nvidia_cuda_nvrtc", "cuda_nvrtc", "cudatoolkit"];
pub const PTXAS: &[&str] = &["nvidia_cuda_nvcc", "cuda_nvcc"];

pub struct Labels<'a> {
    pub files: &'a Files<'a>,
    pub variables: &'a Variables,
    pub survey: &'a Survey,
}

impl Labels<'_> {
    /// What the installation around `file` says of a component.
    pub fn around(&self, file: &Path, component: &[&str]) -> Vec<Toolkit> {
        let mut folders = file.ancestors().skip(1).map(|folder| self.of_folder(folder, component));
        folders.find(|labels| !labels.is_empty()).unwrap_or_else(|| {
            // The variables describe the base image, and nothing that pip or conda added.
            let is_added = self.survey.is_in_packages(file);
            self.of_base_image().filter(|_| !is_added).into_iter().collect()
        })
    }

    /// The runtimes that the image claims to have.
    pub fn all(&self) -> Vec<Toolkit> {
        let folders = self.survey.packages.union(&self.survey.prefixes);
        let installed: Vec<Toolkit> = folders.flat_map(|folder| self.of_folder(folder, RUNTIME)).collect();
        if installed.is_empty() { self.of_base_image().into_iter().collect() } else { installed }
    }

    fn of_folder(&self, folder: &Path, component: &[&str]) -> Vec<Toolkit> {
        if self.survey.packages.contains(folder) {
            self.of_packages(folder.to_owned(), component)
        } else if name_of(folder).starts_with("cuda") && self.files.folder(folder.join("conda-meta")).is_none() {
            self.of_toolkit(folder).into_iter().collect()
        } else {
            self.of_packages(folder.join("conda-meta"), component)
        }
    }

    /// From names such as `nvidia_cuda_runtime_cu12-12.4.127.dist-info` and `cuda-cudart-13.2.51-hecca717_0.json`.
    fn of_packages(&self, folder: PathBuf, component: &[&str]) -> Vec<Toolkit> {
        let names = self.files.listing(&folder);
        let label = |name: &String, package: &str| {
            let version =
                name.replace('-', "_").starts_with(package).then(|| name.split('-').find_map(Version::leading));
            Some(Toolkit::new(version??, folder.join(name)))
        };
        let mut by_package =
            component.iter().map(|package| names.iter().filter_map(|name| label(name, package)).collect());
        by_package.find(|labels: &Vec<Toolkit>| !labels.is_empty()).unwrap_or_default()
    }

    fn of_toolkit(&self, folder: &Path) -> Option<Toolkit> {
        let from_file = |name: &str, parse: fn(&str) -> Option<Version>| {
            let path = folder.join(name);
            Some(Toolkit::new(parse(&self.files.text(&path)?)?, path))
        };
        let in_json = |text: &str| {
            let json: serde_json::Value = serde_json::from_str(text).ok()?;
            ["cuda_cudart", "cuda"].iter().find_map(|key| Version::leading(json[key]["version"].as_str()?))
        };
        let in_name = || {
            let version = Version::leading(name_of(folder).strip_prefix("cuda-")?)?;
            // A folder that holds only `compat` is a driver's.
            ["lib64", "targets"].iter().find_map(|name| self.files.folder(folder.join(name)))?;
            Some(Toolkit::new(version, folder))
        };
        from_file("version.json", in_json)
            .or_else(|| from_file("version.txt", |text| text.split_whitespace().find_map(Version::leading)))
            .or_else(in_name)
    }

    fn of_base_image(&self) -> Option<Toolkit> {
        let plain = ["NV_CUDA_CUDART_VERSION", "CUDA_VERSION"].iter().find_map(|name| {
            let (value, file) = self.variables.get(name)?;
            Some(Toolkit::new(Version::leading(value)?, file))
        });
        plain.or_else(|| {
            let (value, file) = self.variables.get(REQUIREMENT)?;
            Some(Toolkit::new(requirement(value)?.0, file))
        })
    }
}

pub const REQUIREMENT: &str = "NVIDIA_REQUIRE_CUDA";

/// The release that a requirement asks for, and the driver branches that it accepts in its place.
pub fn requirement(text: &str) -> Option<(Version, Vec<u32>)> {
    let text = text.to_ascii_lowercase();
    let values = |key: &'static str| text.split([' ', ',']).filter_map(move |term| term.strip_prefix(key));
    let mut branches: Vec<u32> = values("driver>=").filter_map(|value| value.split('.').next()?.parse().ok()).collect();
    branches.sort_unstable();
    branches.dedup();
    Some((values("cuda>=").find_map(Version::leading)?, branches))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_requirement_gives_its_release_and_branches() {
        let text = "cuda>=11.8 brand=tesla,driver>=470,driver<471 BRAND=nvidia,Driver>=450,driver<451";
        assert_eq!(requirement(text), Some((Version::new(11, 8), vec![450, 470])));
        assert_eq!(requirement("brand=tesla"), None);
    }
}
