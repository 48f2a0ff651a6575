//! The check before exec. It refuses only what is sure to fail, warns of what is likely to, and is otherwise silent.
//!
//! A launch has milliseconds, so this check glances where `gpurun check` reads everything, and remembers its decisions.

use std::ffi::OsString;
use std::fs::File;

use std::path::{Path, PathBuf};
use std::time::Instant;

use super::rules::{Cause, DriverVersion, Gpu, Judgement, Reason, Severity, Target, Verdict, could_run, judge};
use crate::cuda::inspect::{Command, Depth, DriverCopy, Facts, Holder, Inspector};
use crate::format::fatbin::Version;
use crate::image::Image;
use crate::report::{self, Message};
use crate::request::CudaCheck;

/// The host's files usually hide what the image has here.
const USUALLY_BOUND: &[&str] = &["/tmp", "/var/tmp", "/home"];

pub struct Launch<'a> {
    pub image: &'a Image,
    /// Empty for a runscript or a shell.
    pub command: &'a [OsString],
    /// The kernel module's version, such as `580.178.04`.
    pub driver: &'a str,
    /// The model names of the job's GPUs. Empty if they are not known.
    pub gpus: &'a [String],
    /// With `Off` there is no objection, but the driver's libraries are still chosen.
    pub check: CudaCheck,
    /// Where the container differs from the image: the targets of the user's binds.
    pub covered: &'a [PathBuf],
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Decision {
    /// Why the launch must stop, with its hints. Only under `CudaCheck::Enforce`.
    pub refusal: Option<Message>,
    pub warning: Option<Message>,
    /// The image's forward-compatibility libraries, to be loaded in place of the host's of the same soname.
    pub compat: Vec<Library>,
    /// Stubs and other drivers in the image. Each must be covered by the library of that soname that the job loads.
    pub shadows: Vec<Library>,
    /// Lines for `--dry-run`.
    pub explanation: Vec<String>,
}

/// A driver library in the image.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Library {
    /// The name that programs ask for, such as `libcuda.so.1`.
    pub soname: String,
    /// The regular file: absolute in the image, and free of links.
    pub path: PathBuf,
}

/// Never fails, and starts no thread: what cannot be read is no reason to stop a job.
pub fn decide(launch: &Launch) -> Decision {
    let began = Instant::now();
    let decision = super::decision_cache::recall_or(launch, || decide_afresh(launch));
    report::debug(format_args!("the CUDA check took {} µs", began.elapsed().as_micros()));
    decision
}

/// The same, without reading or filling the cache.
pub fn decide_afresh(launch: &Launch) -> Decision {
    launch.driver.parse().map(|driver| Check::new(launch, driver).decide()).unwrap_or_default()
}

struct Check<'a> {
    launch: &'a Launch<'a>,
    /// One for each model of GPU. Never empty.
    targets: Vec<Target>,
}

/// How much the command tells of the CUDA code that will run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Subject {
    /// A CUDA program. A relative path may lead elsewhere in the container than on the host.
    Program { is_certain: bool },
    /// An interpreter or a script, which will probably use the image's frameworks.
    Frameworks,
    /// A program that does not use CUDA.
    Other,
}

impl<'a> Check<'a> {
    fn new(launch: &'a Launch, driver: DriverVersion) -> Self {
        let mut names: Vec<&String> = launch.gpus.iter().collect();
        names.sort();
        names.dedup();
        let mut gpus: Vec<_> =
            names.iter().map(|it| Some(Gpu::named(it).unwrap_or_else(|_| Gpu::unknown(it)))).collect();
        gpus.resize(gpus.len().max(1), None);
        Check { launch, targets: gpus.into_iter().map(|gpu| Target { driver: Some(driver.clone()), gpu }).collect() }
    }

    fn decide(&self) -> Decision {
        let capabilities: Vec<Version> = self.targets.iter().filter_map(|it| it.gpu.as_ref()?.capability).collect();
        let (mut facts, mut subject) = self.gather(Depth::Quick, &capabilities);
        let mut judgements = self.judge(&facts);
        let is_driver_too_old = |it: &Judgement| failures(it).any(|reason| reason.cause == Cause::DriverTooOld);
        if judgements.iter().all(is_driver_too_old) && self.launch.check != CudaCheck::Off {
            // An older toolkit or compat libraries may lie where a glance does not reach.
            (facts, subject) = self.gather(Depth::Names, &capabilities);
            judgements = self.judge(&facts);
        }
        let mut decision = choose_drivers(&facts, &judgements);
        decision.explanation = judgements.iter().flat_map(|judgement| explain(judgement, &facts)).collect();
        let is_sure = |reason: &&Reason| self.is_sure(reason, &facts, subject);
        let sure: Option<Vec<&Reason>> = judgements.iter().map(|it| failures(it).find(is_sure)).collect();
        let likely = judgements.iter().flat_map(|it| &it.reasons).find(|reason| is_likely(reason, subject));
        match (self.launch.check, sure.map(|reasons| reasons[0])) {
            (CudaCheck::Off, _) => {}
            (CudaCheck::Enforce, Some(reason)) => {
                decision.refusal = Some(Message::from(reason).hint("--cuda-check=warn starts the job all the same"));
            }
            (_, sure) => decision.warning = sure.or(likely).map(Message::from),
        }
        decision
    }

    fn judge(&self, facts: &Facts) -> Vec<Judgement> {
        self.targets.iter().map(|target| judge(facts, target)).collect()
    }

    fn gather(&self, depth: Depth, capabilities: &[Version]) -> (Facts, Subject) {
        let mut inspector = Inspector::new(self.launch.image, depth, capabilities);
        let Some(word) = self.launch.command.first().map(Path::new) else {
            return (inspector.image(None), Subject::Frameworks);
        };
        let is_relative = word.is_relative() && is_path(word);
        let program = match if is_relative { Command::Absent } else { inspector.command(word.as_os_str()) } {
            Command::Python { prefix } => return (inspector.image(Some(&prefix)), Subject::Frameworks),
            Command::Launcher(_) => None,
            Command::Binary(path) => inspector.program(&path),
            Command::Absent => open_on_host(word).and_then(|file| inspector.host_program(word, &file)),
        };
        match program {
            None => (inspector.image(None), Subject::Frameworks),
            Some(facts)
                if facts.consumers.iter().any(|consumer| consumer.has_runtime || !consumer.kernels.is_empty()) =>
            {
                (facts, Subject::Program { is_certain: !is_relative })
            }
            Some(_) => {
                inspector.skip_kernels();
                (inspector.image(None), Subject::Other)
            }
        }
    }

    /// Whether a failure leaves the command no way to do its work.
    fn is_sure(&self, reason: &Reason, facts: &Facts, subject: Subject) -> bool {
        let file = reason.file.as_deref();
        let is_in_image =
            |file: &Path| crate::image::resolve(&*self.launch.image.tree, file).is_ok_and(|it| it.node.is_some());
        let is_replaced = file.is_some_and(|file| {
            let is_usually_bound = USUALLY_BOUND.iter().any(|folder| file.starts_with(folder)) && is_in_image(file);
            is_usually_bound || self.launch.covered.iter().any(|target| file.starts_with(target))
        });
        match (reason.cause, subject) {
            _ if is_replaced => false,
            (Cause::GpuUnsupportedByDriver, _) => true,
            (Cause::DriverTooOld, Subject::Program { is_certain: true }) => true,
            // The command may start any toolkit in the image. A framework without its libraries runs on the CPU.
            (Cause::DriverTooOld, _) => {
                facts.consumers.iter().any(|consumer| consumer.missing.is_empty())
                    && self.targets.iter().all(|target| facts.toolkits.iter().all(|it| !could_run(it, facts, target)))
            }
            (
                Cause::NoKernelCode | Cause::PtxTooNew | Cause::CompressionTooNew,
                Subject::Program { is_certain: true },
            ) => {
                // A program may well never launch the kernels of a library that it links, such as OpenCV's.
                let mut all = facts.consumers.iter().flat_map(|consumer| &consumer.kernels);
                all.any(|kernels| kernels.holder == Holder::Program && Some(kernels.file.as_path()) == file)
            }
            _ => false,
        }
    }
}

fn failures(judgement: &Judgement) -> impl Iterator<Item = &Reason> {
    judgement.reasons.iter().filter(|reason| reason.severity == Severity::Failure)
}

/// Whether the user should hear of it. Binds may bring a missing library, and the loader names one that they do not.
fn is_likely(reason: &Reason, subject: Subject) -> bool {
    subject != Subject::Other
        && match reason.severity {
            Severity::Failure => reason.cause != Cause::MissingLibrary,
            Severity::Unknown => reason.cause == Cause::NoKernelCode,
            Severity::Limit | Severity::Note => false,
        }
}

/// Compat libraries serve the whole job, so each of its GPUs must bear them.
fn choose_drivers(facts: &Facts, judgements: &[Judgement]) -> Decision {
    let is_harmless = |index: &usize| judgements.iter().all(|judgement| judgement.harmless_drivers.contains(index));
    let libraries = |copy: &DriverCopy| -> Vec<Library> {
        copy.libraries.iter().map(|(soname, path)| Library { soname: soname.clone(), path: path.clone() }).collect()
    };
    match judgements.iter().filter_map(|judgement| judgement.compat).find(is_harmless) {
        Some(index) => Decision { compat: libraries(&facts.drivers[index]), ..Decision::default() },
        None => {
            let harmful = facts.drivers.iter().enumerate().filter(|(index, _)| !is_harmless(index));
            Decision { shadows: harmful.flat_map(|(_, copy)| libraries(copy)).collect(), ..Decision::default() }
        }
    }
}

fn explain(judgement: &Judgement, facts: &Facts) -> Vec<String> {
    let verdict = match judgement.verdict {
        Verdict::NoCuda if !facts.is_about_program => "no CUDA in the usual places",
        verdict => verdict.name(),
    };
    let reasons = judgement.reasons.iter().filter(|reason| !matches!(reason.cause, Cause::NoCuda | Cause::Remark));
    let lines = reasons.map(|reason| format!("CUDA check: {}", reason.message));
    [format!("CUDA check at a glance: {verdict}")].into_iter().chain(lines).collect()
}

/// Whether a command's first word is a path, and not a name to look up.
pub(super) fn is_path(word: &Path) -> bool {
    word.as_os_str().as_encoded_bytes().contains(&b'/')
}

/// A program that the image lacks comes from the host, through the current directory or a bind.
pub(super) fn open_on_host(word: &Path) -> Option<File> {
    is_path(word).then(|| crate::sys::file::open_regular(word).ok())?.map(|(file, _)| file)
}
