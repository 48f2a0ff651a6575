//! The CUDA runtime against the driver, the toolkit against the GPU.

use super::{Device, Node};
use crate::cuda::inspect::{Consumer, ConsumerKind, Holder, Toolkit};
use crate::cuda::rules::catalogue::{self, GENERATIONS, RELEASES};
use crate::cuda::rules::{Cause, DriverVersion, Reason, Severity};
use crate::format::fatbin::Version;

/// From this major version on, a runtime works on every driver of its own major version.
pub const FIRST_WITH_MINOR_COMPATIBILITY: u32 = 11;
pub const NO_KERNEL_IMAGE: &str = "no kernel image is available for execution on the device (209)";

pub fn reasons(consumer: &Consumer, node: Node) -> Vec<Reason> {
    let mut reasons = Vec::new();
    let is_settled_by_compiler = consumer.compilers.iter().any(|compiler| Some(compiler.kind) == consumer.relies_on);
    let Some(toolkit) = toolkit_of(consumer) else {
        let is_explained = !consumer.missing.is_empty() || !consumer.damage.is_empty() || is_settled_by_compiler;
        if !is_explained && (consumer.has_runtime || consumer.kernels.is_empty()) {
            let what = if consumer.kernels.is_empty() {
                "neither its toolkit nor its kernel code"
            } else {
                "no toolkit version"
            };
            let reason = Reason::new(
                Severity::Unknown,
                Cause::UnknownToolkit,
                format!("{} uses CUDA, but {what} can be read", consumer.name),
            );
            reasons.push(reason.file(&consumer.file).remedy("try it in a short job"));
        }
        return reasons;
    };
    // What has no runtime and only runs a compiler asks nothing of the driver but to load the result.
    let is_only_compiler = is_settled_by_compiler && !consumer.has_runtime && consumer.kernels.is_empty();
    let driver = node.driver.filter(|driver| !is_only_compiler || is_too_new(&toolkit, driver));
    reasons.extend(driver.map(|driver| against_driver(consumer, &toolkit, driver)));
    let has_own_kernels = consumer.kernels.iter().any(|it| it.holder != Holder::Vendor && !it.is_partial);
    let is_generic = matches!(consumer.kind, ConsumerKind::Package | ConsumerKind::Toolkit);
    if is_generic && !has_own_kernels && !is_settled_by_compiler {
        reasons.extend(node.gpu.and_then(|gpu| against_gpu(consumer, &toolkit, gpu)));
    }
    reasons
}

/// The consumer's toolkit, with what its PTX adds where the runtime did not say.
fn toolkit_of(consumer: &Consumer) -> Option<Toolkit> {
    let hint = || consumer.newest_ptx().and_then(|(isa, file)| Some((catalogue::release_of_ptx(isa)?.version, file)));
    match &consumer.toolkit {
        Some(toolkit) if toolkit.minor.is_none() => {
            let minor = hint().filter(|(version, _)| version.major == toolkit.major).map(|(version, _)| version.minor);
            Some(Toolkit { minor, ..toolkit.clone() })
        }
        None if consumer.has_runtime => hint().map(|(version, file)| Toolkit::new(version, file)),
        toolkit => toolkit.clone(),
    }
}

fn subject(consumer: &Consumer, toolkit: &Toolkit) -> String {
    match consumer.kind {
        ConsumerKind::Toolkit => format!("the image has CUDA {toolkit}"),
        _ => format!("{} uses CUDA {toolkit}", consumer.name),
    }
}

/// Whether a toolkit's runtime is sure to refuse a driver.
fn is_too_new(toolkit: &Toolkit, driver: &DriverVersion) -> bool {
    let offer = driver.offer();
    let has_leeway = toolkit.major >= FIRST_WITH_MINOR_COMPATIBILITY && toolkit.major == offer.cuda.major;
    let is_above_floor = catalogue::oldest_driver(toolkit.earliest()).is_none_or(|floor| driver.is_at_least(floor));
    toolkit.earliest() > offer.cuda && !offer.is_lower_bound && !(has_leeway && is_above_floor)
}

fn against_driver(consumer: &Consumer, toolkit: &Toolkit, driver: &DriverVersion) -> Reason {
    let (offer, subject) = (driver.offer(), subject(consumer, toolkit));
    let at_least = if offer.is_lower_bound { "at least " } else { "" };
    let offered = format!("driver {driver} offers {at_least}CUDA {}", offer.cuda);
    let is_last_of_major = RELEASES.iter().any(|it| it.version > offer.cuda)
        && RELEASES.iter().all(|it| it.version <= offer.cuda || it.version.major > toolkit.major);
    let reason = if is_too_new(toolkit, driver) {
        let needed = match catalogue::oldest_driver(toolkit.earliest()) {
            Some(oldest) => format!("driver {oldest} or newer"),
            None => format!("a driver for CUDA {}", toolkit.major),
        };
        let has_leeway = offer.cuda.major >= FIRST_WITH_MINOR_COMPATIBILITY && offer.cuda.major < toolkit.major;
        let usable = if has_leeway { format!("{}.x", offer.cuda.major) } else { offer.cuda.to_string() };
        Reason::new(Severity::Failure, Cause::DriverTooOld, format!("{subject}, which needs {needed}, but {offered}"))
            .error("CUDA driver version is insufficient for CUDA runtime version (35)")
            .remedy(format!("use a node with {needed}, or an image built for CUDA {usable} or older"))
    } else if toolkit.latest() <= offer.cuda || toolkit.minor.is_none() && is_last_of_major {
        Reason::new(Severity::Note, Cause::Fits, format!("{subject}, and {offered}"))
    } else if toolkit.major == offer.cuda.major && toolkit.major >= FIRST_WITH_MINOR_COMPATIBILITY {
        let is_sure = toolkit.minor.is_some() && !offer.is_lower_bound;
        let how = if is_sure { "runs by" } else { "may run only by" };
        let full = catalogue::release(toolkit.earliest()).filter(|_| is_sure).map(|release| &release.first_driver);
        let needed = full.map_or("a newer driver".into(), |first| format!("driver {first} or newer"));
        let message = format!("{subject} and {offered}, so it {how} minor-version compatibility");
        Reason::new(Severity::Limit, Cause::MinorVersionCompatibility, message)
            .error("API call is not supported in the installed CUDA driver (36), if it makes a newer call")
            .remedy(format!("for every feature, use a node with {needed}"))
    } else {
        Reason::new(Severity::Unknown, Cause::DriverTooOld, format!("{subject} and {offered}, which may not be enough"))
            .remedy("compare it with the CUDA version that nvidia-smi prints on the node")
    };
    reason.file(&toolkit.evidence)
}

/// Whether a toolkit is too new to compile for the GPU.
pub fn has_dropped(toolkit: &Toolkit, gpu: Device) -> Option<Version> {
    gpu.generation?.last_toolkit.filter(|&last| toolkit.earliest() > last)
}

/// Whether a toolkit is older than any machine code that the GPU runs.
pub fn predates_machine_code(toolkit: &Toolkit, gpu: Device) -> bool {
    let family = GENERATIONS.iter().filter(|it| it.capability.major == gpu.capability.major);
    family.map(|it| it.first_toolkit).min().is_none_or(|first| toolkit.latest() < first)
}

/// For a consumer whose own kernels are not at hand, the toolkit bounds what they can be.
fn against_gpu(consumer: &Consumer, toolkit: &Toolkit, gpu: Device) -> Option<Reason> {
    let (subject, name) = (subject(consumer, toolkit), gpu.describe());
    let reason = if let Some(last) = has_dropped(toolkit, gpu) {
        Reason::new(
            Severity::Failure,
            Cause::GpuUnsupportedByToolkit,
            format!("{subject}, which has no code for {name}"),
        )
        .error(NO_KERNEL_IMAGE)
        .remedy(format!("use a newer GPU, or an image built for CUDA {last} or older"))
    } else if predates_machine_code(toolkit, gpu) {
        let needed = gpu.generation.map_or("a newer CUDA".into(), |it| format!("CUDA {} or newer", it.first_toolkit));
        let message = format!("{subject}, which may not know {name}: only kernels with PTX are sure to run");
        Reason::new(Severity::Unknown, Cause::GpuUnsupportedByToolkit, message)
            .error(NO_KERNEL_IMAGE)
            .remedy(format!("name the program to check, or use an image built for {needed}"))
    } else if consumer.kernels.is_empty() {
        Reason::new(
            Severity::Note,
            Cause::Fits,
            format!("CUDA {toolkit} supports {name}; no kernel code was found to check"),
        )
    } else {
        return None;
    };
    Some(reason.file(&toolkit.evidence))
}
