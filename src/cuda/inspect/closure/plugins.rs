//! Finds the backend with the kernels, for code that has none and loads one as it runs.

use std::path::Path;

use super::Closure;
use crate::cuda::inspect::files::{folder_of, name_of};
use crate::cuda::inspect::loader::Search;
use crate::cuda::inspect::programs::Binary;
use crate::cuda::inspect::{Inspector, Need, libraries, versions};

impl<'a> Closure<'a> {
    fn has_cuda_code(&self) -> bool {
        self.consumer.has_runtime || !self.consumer.kernels.is_empty()
    }

    fn library(&self, name: &str, search: &Search) -> Option<Binary<'a>> {
        let Inspector { files, loader, .. } = self.inspector;
        let (_, file) = loader.find(files, name.as_ref(), search)?;
        Binary::open(&file.path, files.contents(&file)?)
    }

    /// A library without CUDA may load a backend that is named after it, from its own folder or from `plugins` there.
    pub fn add_plugins(&mut self) {
        if self.has_cuda_code() {
            return;
        }
        let files = &self.inspector.files;
        for (library, search) in std::mem::take(&mut self.own_libraries) {
            let Some(stem) = libraries::stem(name_of(&library)).filter(|stem| stem.len() > 3) else { continue };
            for folder in [folder_of(&library).to_owned(), folder_of(&library).join("plugins")] {
                let names = files.listing(&folder);
                let is_backend = |name: &&String, kind: &str| {
                    let rest = libraries::stem(name).and_then(|it| it.strip_prefix(stem)).map(str::to_ascii_lowercase);
                    rest.is_some_and(|rest| {
                        rest.trim_start_matches("_providers").trim_start_matches(['-', '_']) == kind
                    })
                };
                if let Some(name) = names.iter().find(|name| is_backend(name, "hip")) {
                    self.rocm.get_or_insert_with(|| folder.join(name));
                }
                if let Some(name) = names.iter().find(|name| is_backend(name, "cuda")) {
                    self.load(&folder.join(name).to_string_lossy(), &library, &search, Need::Always, false);
                    return self.follow();
                }
            }
        }
    }

    /// A program without CUDA may open a library with kernels by a literal name.
    pub(super) fn add_named_plugin(&mut self, path: &Path, binary: &Binary, search: &Search) {
        let effort = &self.inspector.effort;
        if self.has_cuda_code() || !effort.has_time_to_search() {
            return;
        }
        let search = search.of_dependency(path, &binary.linking);
        let has_kernels = |name: &String| self.library(name, &search).is_some_and(|it| it.kernel_bytes() > 0);
        let is_own = |name: &String| name.contains(".so") && !libraries::is_vendor(name) && !libraries::is_driver(name);
        if let Some(name) = binary.literals("lib", effort).into_iter().filter(is_own).find(has_kernels) {
            self.consumer.is_optional = true;
            self.load(&name, path, &search, Need::Always, false);
            self.follow();
        }
    }

    /// A program without CUDA may link a library that opens the driver and launches kernels, as `ffmpeg` does. MPI opens
    /// it only to copy, and what the libraries link in their turn is seldom what the program is for.
    pub(super) fn add_driver_backend(&mut self, path: &Path, binary: &Binary, search: &Search) {
        let effort = &self.inspector.effort;
        if self.uses_driver || self.has_cuda_code() || !effort.is_full() {
            return;
        }
        let search = search.of_dependency(path, &binary.linking);
        let open = |name: &str| self.library(name, &search);
        self.uses_driver = binary.needed().filter(|name| !libraries::is_system(name)).filter_map(open).any(|it| {
            it.mentions_driver(effort) && versions::mentions(it.contents, &it.sections, "cuLaunchKernel", effort)
        });
    }
}
