//! The check before exec. It refuses only what is sure to fail, warns of what is likely to, and is otherwise silent.
//!
//! A launch has milliseconds, so this check glances where `gpurun check` reads everything, and remembers its decisions.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::decision_cache::{self, Basis};
use super::inspect::{ConsumerKind, Depth, DriverCopy, Facts, Holder, Inspector, Need, Subject, Toolkit};
use super::job::{Job, Root};
use super::rules::{Cause, DriverVersion, Gpu, Judgement, Reason, Severity, Target, Verdict, could_run, judge};
use super::view::View;
use crate::format::fatbin::Version;
use crate::image::Image;
use crate::report::{self, Message};
use crate::request::CudaCheck;

/// The host's files usually hide what the image has here.
const USUALLY_BOUND: &[&str] = &["/tmp", "/var/tmp", "/home"];

pub struct Launch<'a> {
    pub image: &'a Image,
    pub job: &'a Job,
    /// The kernel module's version, such as `580.178.04`.
    pub driver: &'a str,
    /// The model names of the job's GPUs. Empty if they are not known.
    pub gpus: &'a [String],
    /// With `Off` there is no objection, but the driver's libraries are still chosen.
    pub check: CudaCheck,
    /// Gives the job's `host_libraries`.
    pub find_libraries: &'a dyn Fn() -> Vec<(OsString, PathBuf)>,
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
    let decision = decision_cache::recall_or(launch, || decide_with_basis(launch));
    report::debug(format_args!("the CUDA check took {} µs", began.elapsed().as_micros()));
    decision
}

/// The same, without reading or filling the cache.
pub fn decide_afresh(launch: &Launch) -> Decision {
    decide_with_basis(launch).0
}

fn decide_with_basis(launch: &Launch) -> (Decision, Basis) {
    let job = &launch.job.clone().with_libraries((launch.find_libraries)());
    let launch = &Launch { job, ..*launch };
    launch.driver.parse().map(|driver| Check::new(launch, driver).decide()).unwrap_or_default()
}

struct Check<'a> {
    launch: &'a Launch<'a>,
    /// One for each model of GPU. Never empty.
    targets: Vec<Target>,
}

/// How much the command tells of the CUDA code that will run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Knowledge {
    /// It starts CUDA programs. A relative path may lead elsewhere in the container than on the host.
    Programs { is_certain: bool },
    /// It imports these packages.
    Imports,
    /// It will probably use the image's main users of CUDA. It may also start what a bind brings.
    Little { may_leave_the_image: bool },
    /// It does not use CUDA itself.
    NoUse,
}

impl<'a> Check<'a> {
    fn new(launch: &'a Launch, driver: DriverVersion) -> Self {
        let mut names: Vec<&String> = launch.gpus.iter().collect();
        names.sort();
        names.dedup();
        let mut gpus: Vec<_> =
            names.iter().map(|it| Some(Gpu::named(it).unwrap_or_else(|_| Gpu::unknown(it)))).collect();
        gpus.resize(gpus.len().max(1), None);
        Check {
            launch,
            targets: gpus
                .into_iter()
                .map(|gpu| Target { driver: Some(driver.clone()), gpu, architecture: None })
                .collect(),
        }
    }

    fn decide(&self) -> (Decision, Basis) {
        let capabilities: Vec<Version> = self.targets.iter().filter_map(|it| it.gpu.as_ref()?.capability).collect();
        let root = Root::of(self.launch.image);
        let view = View::new(root.tree.clone(), self.launch.job);
        let mut inspector = Inspector::new(&view, &root, self.launch.job, Depth::Quick, &capabilities);
        let (mut facts, subject, mut knowledge) = self.gather(&mut inspector);
        let mut judgements = self.judge(&facts);
        let is_driver_too_old = |it: &Judgement| failures(it).any(|reason| reason.cause == Cause::DriverTooOld);
        // An older toolkit or compat libraries may lie where a glance does not reach.
        let is_objected = judgements.iter().all(is_driver_too_old) && self.launch.check != CudaCheck::Off;
        if is_objected && inspector.look_further(subject) {
            (facts, _, knowledge) = self.gather(&mut inspector);
            judgements = self.judge(&facts);
        }
        let mut decision = choose_drivers(&facts, &judgements);
        decision.explanation = judgements.iter().flat_map(|judgement| explain(judgement, &facts)).collect();
        let is_sure = |reason: &&Reason| self.is_sure(reason, &facts, knowledge);
        let sure: Option<Vec<&Reason>> = judgements.iter().map(|it| failures(it).find(is_sure)).collect();
        let likely = judgements.iter().flat_map(|it| &it.reasons).find(|it| self.is_likely(it, knowledge));
        match (self.launch.check, sure.map(|reasons| reasons[0])) {
            (CudaCheck::Off, _) => {}
            (CudaCheck::Enforce, Some(reason)) => {
                decision.refusal = Some(Message::from(reason).hint("--cuda-check=warn starts the job all the same"));
            }
            (_, sure) => decision.warning = sure.or(likely).map(Message::from),
        }
        let has_package = facts.consumers.iter().any(|it| it.kind == ConsumerKind::Package);
        let is_silent = decision.refusal.is_none() && decision.warning.is_none() && self.launch.check != CudaCheck::Off;
        if is_silent && subject == Subject::Anything && !has_package && !inspector.command.has_python() {
            decision.warning = self.warn_of_programs(&inspector, knowledge);
        }
        let command = &inspector.command;
        (decision, Basis::new(self.launch.job, command.unread_words, command.uses_directory, view.all_witnesses()))
    }

    /// The job may start another program than the image's usual ones, so they neither refuse it nor choose its driver.
    fn warn_of_programs(&self, inspector: &Inspector, knowledge: Knowledge) -> Option<Message> {
        let judgements = self.judge(&inspector.usual_programs());
        let failing = judgements.iter().filter(|it| !it.verdict.runs() && it.compat.is_none());
        failing.flat_map(|it| &it.reasons).find(|it| self.is_likely(it, knowledge)).map(Message::from)
    }

    fn judge(&self, facts: &Facts) -> Vec<Judgement> {
        self.targets.iter().map(|target| judge(facts, target)).collect()
    }

    fn gather(&self, inspector: &mut Inspector) -> (Facts, Subject, Knowledge) {
        let (job, command) = (self.launch.job, &inspector.command);
        let (facts, subject) = inspector.facts();
        let has_code =
            facts.consumers.iter().any(|it| it.has_runtime || !it.kernels.is_empty() || it.relies_on.is_some());
        let knowledge = match subject {
            Subject::Anything => Knowledge::Little { may_leave_the_image: command.has_gaps && !job.binds.is_empty() },
            Subject::Programs if has_code => Knowledge::Programs { is_certain: !command.uses_directory },
            Subject::Programs if !facts.consumers.iter().any(|it| !it.missing.is_empty()) => Knowledge::NoUse,
            Subject::Imports if facts.consumers.is_empty() => Knowledge::NoUse,
            Subject::Programs | Subject::Imports => Knowledge::Imports,
        };
        // What it starts in turn needs the right driver too.
        (if knowledge == Knowledge::NoUse { inspector.labels_of_image() } else { facts }, subject, knowledge)
    }

    /// Whether a failure leaves the command no way to do its work.
    fn is_sure(&self, reason: &Reason, facts: &Facts, knowledge: Knowledge) -> bool {
        let file = reason.file.as_deref();
        let is_in_image =
            |file: &Path| crate::image::resolve(&*self.launch.image.tree, file).is_ok_and(|it| it.node.is_some());
        let is_hidden = |file: &Path| USUALLY_BOUND.iter().any(|folder| file.starts_with(folder)) && is_in_image(file);
        // A framework without its libraries runs on the CPU.
        let is_whole = facts.consumers.iter().any(|it| it.missing.iter().all(|it| it.need == Need::SomeCalls));
        let is_used = facts.consumers.iter().any(|consumer| !consumer.is_optional);
        match (reason.cause, knowledge) {
            _ if file.is_some_and(is_hidden) => false,
            (_, Knowledge::NoUse) => false,
            (Cause::GpuUnsupportedByDriver, _) => true,
            (Cause::DriverTooOld, Knowledge::Programs { is_certain: true }) => is_used,
            (Cause::DriverTooOld, Knowledge::Imports) => {
                let is_too_new = |it: &Toolkit| self.targets.iter().all(|target| !could_run(it, facts, target));
                is_whole && is_used && facts.consumers.iter().all(|it| it.toolkit.as_ref().is_some_and(is_too_new))
            }
            // The command may start any toolkit in the image.
            (Cause::DriverTooOld, Knowledge::Little { may_leave_the_image: false }) => {
                is_whole
                    && self.targets.iter().all(|target| facts.toolkits.iter().all(|it| !could_run(it, facts, target)))
            }
            (
                Cause::NoKernelCode | Cause::PtxTooNew | Cause::CompressionTooNew,
                Knowledge::Programs { is_certain: true },
            ) => {
                // A program may well never launch the kernels of a library that it links, such as OpenCV's.
                let mut all = facts.consumers.iter().flat_map(|consumer| &consumer.kernels);
                all.any(|kernels| kernels.holder == Holder::Program && Some(kernels.file.as_path()) == file)
            }
            _ => false,
        }
    }

    /// Whether the user should hear of it. What a glance has read only a part of is `unknown`, and likely to fail.
    fn is_likely(&self, reason: &Reason, knowledge: Knowledge) -> bool {
        match (reason.severity, reason.cause) {
            (severity, cause) if knowledge == Knowledge::NoUse => {
                severity == Severity::Failure && matches!(cause, Cause::DriverTooOld | Cause::GpuUnsupportedByDriver)
            }
            (Severity::Failure, _) => true,
            (Severity::Unknown, cause) => {
                matches!(cause, Cause::NoKernelCode | Cause::PtxTooNew | Cause::CompressionTooNew)
            }
            (Severity::Limit | Severity::Note, _) => false,
        }
    }
}

fn failures(judgement: &Judgement) -> impl Iterator<Item = &Reason> {
    judgement.reasons.iter().filter(|reason| reason.severity == Severity::Failure)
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
