//! Applies the rules to each consumer of CUDA, and weighs the consumers against each other.
//!
//! A program runs when the kernel module supports the GPU, the user-mode driver is new enough for its runtime, and each
//! kernel that it launches has code for the GPU. What the facts do not settle is `unknown`.

mod catalogue;
mod compat;
mod compilers;
mod driver;
mod gpu;
mod kernels;
mod reason;
mod runtime;

use self::catalogue::Generation;
pub use self::driver::{DriverVersion, Offer};
pub use self::gpu::{Brand, Gpu, Unclear};
pub use self::reason::{Cause, Reason, Severity, Verdict};
use crate::cuda::inspect::{Consumer, ConsumerKind, Facts, Remark, Toolkit};
use crate::format::fatbin::Version;

/// The most notes on samples and optional libraries.
const MINOR_CONSUMER_NOTES: usize = 5;

/// A kind of node. What is left out is not checked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub driver: Option<DriverVersion>,
    pub gpu: Option<Gpu>,
}

#[derive(Clone, Debug)]
pub struct Judgement {
    pub verdict: Verdict,
    /// The gravest first.
    pub reasons: Vec<Reason>,
    /// The one of the facts' drivers that the job should load in place of the host's.
    pub compat: Option<usize>,
    /// Those of the facts' drivers that could be loaded without harm.
    pub harmless_drivers: Vec<usize>,
}

/// What a job finds on a node. `driver` is the user-mode driver in effect: the host's, or the image's compat.
#[derive(Clone, Copy)]
struct Node<'a> {
    driver: Option<&'a DriverVersion>,
    gpu: Option<Device<'a>>,
}

#[derive(Clone, Copy)]
struct Device<'a> {
    name: &'a str,
    capability: Version,
    /// A capability newer than our tables has none.
    generation: Option<&'static Generation>,
}

impl Device<'_> {
    /// `Tesla T4 (sm_75)`.
    fn describe(&self) -> String {
        let architecture = format!("sm_{}", self.capability.tenths());
        if self.name == architecture { architecture } else { format!("{} ({architecture})", self.name) }
    }
}

pub fn judge(facts: &Facts, target: &Target) -> Judgement {
    let gpu = target.gpu.as_ref().and_then(|gpu| {
        let capability = gpu.capability?;
        Some(Device { name: &gpu.name, capability, generation: catalogue::generation(capability) })
    });
    // With no driver given, the best case is the last one that supports the GPU.
    let last_driver = gpu.and_then(|gpu| gpu.generation?.last_branch?.to_string().parse().ok());
    let host = Node { driver: target.driver.as_ref().or(last_driver.as_ref()), gpu };
    let brand = target.gpu.as_ref().and_then(|gpu| gpu.brand);
    let compat::Choice { mut reasons, node, compat, harmless_drivers } = compat::choose(facts, host, brand);

    let hides_consumers = if facts.consumers.is_empty() { Severity::Unknown } else { Severity::Note };
    reasons.extend(facts.damage.iter().map(|damage| unreadable(hides_consumers, damage)));
    let is_without_cuda = facts.consumers.is_empty() && facts.damage.is_empty();
    if is_without_cuda {
        let subject = if facts.is_about_program { "the program does not use" } else { "nothing was found that uses" };
        reasons.push(Reason::new(Severity::Note, Cause::NoCuda, format!("{subject} CUDA")));
    } else {
        reasons.extend(gpu.zip(target.driver.as_ref()).and_then(|(gpu, driver)| kernel_module(gpu, driver)));
        reasons.extend(unchecked(target));
    }
    reasons.extend(minor_consumer_notes(facts, Node { driver: node.as_ref().or(host.driver), gpu }));
    reasons.extend(facts.remarks.iter().map(|it| Reason::new(Severity::Note, Cause::Remark, &it.text).file(&it.file)));
    reasons.sort_by_key(|reason| std::cmp::Reverse(reason.severity));
    let verdict = if is_without_cuda { Verdict::NoCuda } else { Verdict::of(&reasons) };
    if verdict == Verdict::Fails {
        // What else would have worked only distracts from the remedy.
        let is_beside_the_point = |it: &Reason| it.cause == Cause::Fits || it.severity == Severity::Limit;
        reasons.retain(|reason| reason.cause == Cause::ForwardCompatibility || !is_beside_the_point(reason));
    }
    Judgement { verdict, reasons, compat, harmless_drivers }
}

/// Whether a toolkit's runtime may start on the target, with the host's driver or with one of the image's.
pub fn could_run(toolkit: &Toolkit, facts: &Facts, target: &Target) -> bool {
    let consumer = Consumer { kind: ConsumerKind::Toolkit, toolkit: Some(toolkit.clone()), ..Consumer::default() };
    let alone = Facts { consumers: vec![consumer], drivers: facts.drivers.clone(), ..Facts::default() };
    !judge(&alone, target).reasons.iter().any(is_driver_too_old)
}

fn of_consumer(consumer: &Consumer, node: Node) -> Vec<Reason> {
    let mut reasons = runtime::reasons(consumer, node);
    reasons.extend(consumer.kernels.iter().filter_map(|kernels| kernels::reason(kernels, node)));
    reasons.extend(compilers::reasons(consumer, node));
    reasons.extend(consumer.damage.iter().map(|damage| unreadable(Severity::Unknown, damage)));
    // A runtime that does not start hides whatever else the driver is too old for.
    if reasons.iter().any(is_driver_too_old) {
        reasons.retain(|reason| is_driver_too_old(reason) || !reason.cause.is_lifted_by_newer_driver());
    }
    reasons
}

fn is_driver_too_old(reason: &Reason) -> bool {
    reason.cause == Cause::DriverTooOld && reason.severity == Severity::Failure
}

fn of_consumers(facts: &Facts, node: Node) -> Vec<Reason> {
    let mut all: Vec<Vec<Reason>> = facts.consumers.iter().map(|consumer| of_consumer(consumer, node)).collect();
    let any = |is_so: fn(Verdict) -> bool| all.iter().any(|reasons| is_so(Verdict::of(reasons)));
    let (any_runs, any_fails, any_unknown) =
        (any(Verdict::runs), any(|it| it == Verdict::Fails), any(|it| it == Verdict::Unknown));
    if facts.are_alternatives && (any_runs || any_unknown && any_fails) {
        // Of several libraries, those that do not fit are the optional ones. Programs have no such excuse.
        let is_optional = any_runs && facts.consumers.iter().all(|consumer| consumer.kind == ConsumerKind::Library);
        for reason in all.iter_mut().filter(|reasons| !Verdict::of(reasons).runs()).flatten() {
            reason.severity = Severity::Note;
        }
        if any_fails && !is_optional {
            let message = "the image has several users of CUDA, and only some of them fail here";
            let remedy = "name the program to check: gpurun check IMAGE PROGRAM";
            all.push(vec![Reason::new(Severity::Unknown, Cause::Ambiguous, message).remedy(remedy)]);
        }
    }
    let mut reasons: Vec<Reason> = Vec::new();
    for reason in all.into_iter().flatten() {
        if !reasons.contains(&reason) {
            reasons.push(reason);
        }
    }
    reasons
}

fn minor_consumer_notes(facts: &Facts, node: Node) -> Vec<Reason> {
    let gravest = |consumer: &Consumer| {
        let is_fault = |reason: &Reason| reason.severity == Severity::Failure || reason.cause == Cause::Unreadable;
        let reason = of_consumer(consumer, node).into_iter().filter(is_fault).max_by_key(|reason| reason.severity)?;
        let message = format!("not counted, since it is not the main use: {}", reason.message);
        Some(Reason { severity: Severity::Note, message, ..reason })
    };
    let mut notes: Vec<Reason> = facts.minor_consumers.iter().filter_map(gravest).collect();
    if notes.len() > MINOR_CONSUMER_NOTES + 1 {
        let message = format!("{} more samples or optional parts have such faults", notes.len() - MINOR_CONSUMER_NOTES);
        notes.truncate(MINOR_CONSUMER_NOTES);
        notes.push(Reason::new(Severity::Note, Cause::Remark, message));
    }
    notes
}

fn unreadable(severity: Severity, damage: &Remark) -> Reason {
    Reason::new(severity, Cause::Unreadable, format!("a file cannot be read: {}", damage.text))
        .file(&damage.file)
        .remedy("if it matters, build or fetch the image again")
}

/// The kernel module must know the GPU. No library in the image can make up for it.
fn kernel_module(gpu: Device, driver: &DriverVersion) -> Option<Reason> {
    let Generation { name, first_branch, last_branch, .. } = gpu.generation?;
    let remedy = match (first_branch, last_branch) {
        (Some(first), _) if driver.branch() < *first => format!("this {name} GPU needs driver {first} or newer"),
        (_, Some(last)) if driver.branch() > *last => format!("use driver {last}, the last branch for {name}"),
        _ => return None,
    };
    let message = format!("driver {driver} does not support {}", gpu.describe());
    let reason = Reason::new(Severity::Failure, Cause::GpuUnsupportedByDriver, message);
    Some(reason.error("no CUDA-capable device is detected (100)").remedy(remedy))
}

/// Says what a target leaves open.
fn unchecked(target: &Target) -> Option<Reason> {
    let note = |message: &str, remedy: &str| Reason::new(Severity::Note, Cause::Remark, message).remedy(remedy);
    match (&target.driver, &target.gpu) {
        (_, Some(Gpu { name, capability: None, .. })) => {
            let message = format!("the name '{name}' gives no compute capability");
            let remedy = "give the capability instead: nvidia-smi --query-gpu=compute_cap --format=csv prints it";
            Some(Reason::new(Severity::Unknown, Cause::UnknownGpu, message).remedy(remedy))
        }
        (_, None) => Some(note("no GPU was given, so the kernel code was not checked", "add --gpu")),
        (None, _) => Some(note("no driver was given, so the newest one for this GPU was assumed", "add --driver")),
        _ => None,
    }
}
