//! What the host's driver, the scheduler and the hooks add to a container.

mod choice;
mod driver;
mod hooks;
mod loader;

use std::cell::OnceCell;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use self::choice::{Choice, Chooser, Selection};
use self::loader::{ImageLoader, Libraries};
use super::mount::Mount;
use crate::host::allocation::{self, Allocation, Grant, LocalRank, VISIBLE_DEVICES, Variables};
use crate::host::devices::{self, Gpu};
use crate::host::driver::{Driver, missing_node, module_version};
use crate::host::libraries::{HostLibraries, Library};
use crate::image::Image;
use crate::launch::environment::HostVariables;
use crate::report::{self, Hint, message};
use crate::request::GpuRequest;
use crate::request::settings::Settings;

#[derive(Default)]
pub struct Additions {
    /// Made in this order, before the user's binds. A host path that is already visible at its target is skipped.
    pub mounts: Vec<Mount>,
    /// Host entries under `/dev` that a private `/dev` (`--contain`) must have.
    pub devices: Vec<PathBuf>,
    pub variables: HostVariables,
    /// Lines for `--dry-run`: the driver, the allocation, the verdict and the hooks, each with its origin.
    pub explanation: Vec<String>,
    /// Locks that must last as long as the job, such as its claim on a GPU. The command inherits them.
    pub claims: Vec<OwnedFd>,
}

/// Runs on the host, before any namespace is entered, and leaves no thread behind. It prints its own warnings, and
/// fails when the CUDA check refuses the launch. `command` is empty for a runscript or a shell.
pub fn additions(request: &GpuRequest, settings: &Settings, image: &Image, command: &[OsString]) -> Result<Additions> {
    let mut draft = Draft {
        request,
        settings,
        image,
        command,
        host: HostLibraries::default(),
        loader: ImageLoader::new(&*image.tree),
        libraries: Libraries::default(),
        additions: Additions::default(),
    };
    // The first to bring a library keeps its name: the user, then the driver, then the hooks.
    for path in &request.libraries {
        draft.add_users_library(path)?;
    }
    if request.nvidia {
        draft.add_nvidia()?;
    }
    draft.add_hooks()?;

    let Draft { mut additions, libraries, loader, .. } = draft;
    additions.mounts.splice(..0, libraries.mounts(&loader, request.keeps_changes));
    additions.variables.has_libraries = !libraries.is_empty();
    additions.devices.sort();
    additions.devices.dedup();
    Ok(additions)
}

/// The additions so far, and what they are worked out from.
struct Draft<'a> {
    request: &'a GpuRequest,
    settings: &'a Settings,
    image: &'a Image,
    command: &'a [OsString],
    host: HostLibraries,
    loader: ImageLoader<'a>,
    libraries: Libraries,
    additions: Additions,
}

impl Draft<'_> {
    fn add_users_library(&mut self, path: &Path) -> Result<()> {
        let as_given = || {
            let path = std::path::absolute(path).ok().filter(|path| path.is_file())?;
            let any_file = || {
                Some(Library { names: vec![path.file_name()?.into()], path: path.clone(), linking: Default::default() })
            };
            Library::open(path.clone()).or_else(any_file)
        };
        let library = as_given()
            .or_else(|| self.host.find(path.as_os_str(), &[]))
            .with_context(|| format!("--containlibs {}: no such file", path.display()))
            .hint("give a library's path, or a name that `ldconfig -p` lists")?;
        self.libraries.add(&library, "--containlibs");
        Ok(())
    }

    fn add_nvidia(&mut self) -> Result<()> {
        let request = self.request;
        let selection = request.selection.as_deref().map(Selection::parse).transpose()?;
        let driver = Driver::find(&self.settings.gpu, &self.host);
        let gpus = match &driver {
            Ok(driver) if !request.is_dry_run => driver.wake_gpus(),
            _ => devices::gpus(),
        };
        let open = devices::open_only(&gpus);
        let allocation = Allocation::find(&gpus);
        let without_grant = self.settings.gpu.without_grant;
        let chooser = Chooser {
            request,
            without_grant,
            allocation: &allocation,
            gpus: &open,
            driver: driver.as_ref().ok(),
            survey: OnceCell::new(),
        };
        let choice = chooser.choose(selection)?;

        self.explain(match &driver {
            Ok(driver) => format!("driver: {driver}"),
            Err(missing) => format!("driver: {}", missing.cause()),
        });
        self.report(&allocation, &choice, &gpus);
        self.add_device_nodes();
        // Where the node shows a driver but no GPU, as WSL does, the job is taken to have one.
        let has_gpu = match gpus.is_empty() {
            true => !choice.hides_every_gpu() && (!self.additions.devices.is_empty() || module_version().is_some()),
            false => !choice.devices.is_empty(),
        };
        match &driver {
            Ok(driver) => {
                if let Some((cause, remedy)) = missing_node(&gpus).filter(|_| has_gpu && !request.is_dry_run) {
                    report::warning(message!("{cause}").hint(remedy));
                }
                self.add_driver(driver, has_gpu.then(|| models(&choice, &open)).as_deref())?;
            }
            Err(missing) if has_gpu => {
                // Finding the libraries would not help an image that is too new for the module.
                if let Some(module) = &missing.module {
                    self.judge(module, Some(&models(&choice, &open)))?;
                }
                report::warning(
                    message!("this node has GPUs, but the job runs without them: {}", missing.cause())
                        .hint(missing.remedy()),
                );
            }
            Err(_) => {}
        }
        self.additions.variables.pinned = choice.variables(&allocation);
        self.additions.claims = choice.claims;
        Ok(())
    }

    fn report(&mut self, allocation: &Allocation, choice: &Choice, gpus: &[Gpu]) {
        self.explain(format!("allocation: {allocation}"));
        if choice.devices != allocation.devices {
            self.explain(format!("chosen from it: {VISIBLE_DEVICES}={}", allocation::list(&choice.devices)));
        }
        if allocation.ancestor.is_some() {
            report::note(format!("no scheduler variable is set, so the allocation is the parent's: {allocation}"));
        }
        if let Some(fault) = &allocation.fault {
            report::warning(fault.clone());
        }
        if let Some(job) = allocation.job.as_ref().filter(|_| choice.is_withheld && !gpus.is_empty()) {
            let option = job.scheduler.option_for_one_gpu();
            self.note(format!("{job} was granted no GPU, so it sees none; ask for one with {option}"));
        }
        if matches!(allocation.grant, Grant::Unnamed(_)) {
            self.note(format!("the job has {allocation}, so it sees them all and must keep to its own"));
        }
    }

    fn explain(&mut self, line: String) {
        self.additions.explanation.push(line);
    }

    /// For what holds for the whole node: its first rank speaks for the others.
    fn note(&self, text: String) {
        if LocalRank::read(&Variables::of_this_process()).index == 0 {
            report::note(text);
        }
    }
}

/// A device whose GPU is not known tells a model only on a node that has one model.
fn models(choice: &Choice, open: &[Gpu]) -> Vec<String> {
    let only_model = open.first().filter(|first| open.iter().all(|gpu| gpu.model == first.model));
    let model = |index: Option<usize>| index.map_or(only_model, |index| open.get(index))?.model.clone();
    choice.devices.iter().map(|device| model(device.index)).collect::<Option<_>>().unwrap_or_default()
}
