//! Brings the host's driver into the container, and has the CUDA check judge the image against it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::Draft;
use super::loader::generated;
use crate::cuda::launch_check::{self, Decision};
use crate::host::devices;
use crate::host::driver::Driver;
use crate::plan::mount::{Access, Mount};
use crate::report;
use crate::request::CudaCheck;

const REASON: &str = "NVIDIA driver";
/// Vulkan and EGL open these besides the driver's own nodes.
const RENDER_NODES: &str = "/dev/dri";

impl Draft<'_> {
    /// `models` names the job's GPUs as far as they are known, and is `None` if it has none.
    pub(super) fn add_driver(&mut self, driver: &Driver, models: Option<&[String]>) -> Result<()> {
        let decision = self.judge(driver.version.as_deref().unwrap_or_default(), models)?;
        for library in &decision.compat {
            let link_name = (library.soname == "libcuda.so.1").then_some(OsStr::new("libcuda.so"));
            for name in [Some(library.soname.as_ref()), library.path.file_name(), link_name].into_iter().flatten() {
                self.libraries.link(name, &library.path, "the image's forward-compatibility driver");
            }
        }
        for library in &driver.libraries {
            self.libraries.add(library, REASON);
        }
        // DT_RPATH beats both the cache and LD_LIBRARY_PATH, so the only sure way past such a file is to cover it.
        for shadow in &decision.shadows {
            let is_users = self.request.covered.iter().any(|bind| shadow.path.starts_with(bind));
            if let Some(library) = driver.library(&shadow.soname).filter(|_| !is_users) {
                self.bind_read_only(&library.path, &shadow.path, "the host's driver over a stub or stale copy");
            }
        }

        let parts = driver.parts();
        for (program, name) in parts.programs.iter().filter_map(|program| Some((program, program.file_name()?))) {
            self.bind_read_only(program, &Path::new("/usr/bin").join(name), REASON);
        }
        for (source, target) in &parts.data {
            self.bind_read_only(source, target, REASON);
        }
        for file in parts.vendor_files {
            self.additions.mounts.push(generated(self.place_for(file.target), file.text.into(), REASON));
        }
        Ok(())
    }

    pub(super) fn add_device_nodes(&mut self) {
        let mut nodes = devices::nodes();
        if !nodes.is_empty() && Path::new(RENDER_NODES).exists() {
            nodes.push(RENDER_NODES.into());
        }
        self.additions.devices.extend(nodes);
    }

    /// Fails if the CUDA check refuses the launch.
    pub(super) fn judge(&mut self, version: &str, models: Option<&[String]>) -> Result<Decision> {
        let decide = if self.settings.speed.learns() { launch_check::decide } else { launch_check::decide_afresh };
        let mut decision = decide(&launch_check::Launch {
            image: self.image,
            command: self.command,
            driver: version,
            gpus: models.unwrap_or_default(),
            // A job without a GPU, such as one that prepares data, is not sure to fail whatever the driver is.
            check: if models.is_some() { self.request.cuda_check } else { CudaCheck::Off },
            covered: &self.request.covered,
        });
        self.additions.explanation.append(&mut decision.explanation);
        if let Some(refusal) = decision.refusal {
            bail!(refusal);
        }
        if let Some(warning) = &decision.warning {
            report::warning(warning.clone());
        }
        Ok(decision)
    }

    fn bind_read_only(&mut self, source: &Path, target: &Path, reason: &str) {
        self.additions.mounts.push(Mount::bind(source, target, Access::ReadOnly, reason).optional());
    }

    /// The loaders read both `/etc` and `/usr/share`, and would list each GPU twice.
    fn place_for(&self, target: PathBuf) -> PathBuf {
        let under_etc = target.strip_prefix("/usr/share").ok().map(|rest| Path::new("/etc").join(rest));
        under_etc.filter(|path| self.loader.node(path).is_some()).unwrap_or(target)
    }
}
