//! Compilers that run during the job. They must know the GPU, and the driver must accept what they write.

use super::runtime::{has_dropped, predates_machine_code};
use super::{Device, Node};
use crate::cuda::inspect::{Compiler, CompilerKind, Consumer, ConsumerKind, Output};
use crate::cuda::rules::{Cause, DriverVersion, Reason, Severity, catalogue};

pub fn reasons(consumer: &Consumer, node: Node) -> Vec<Reason> {
    // A package that brings several compilers of a kind picks one that suits.
    let of_kind = |kind: CompilerKind| {
        let compilers = consumer.compilers.iter().filter(|compiler| compiler.kind == kind);
        compilers.map(|compiler| fault(consumer, compiler, node)).min_by_key(|it| it.as_ref().map(|it| it.severity))?
    };
    [CompilerKind::Nvrtc, CompilerKind::Ptxas].into_iter().filter_map(of_kind).collect()
}

fn fault(consumer: &Consumer, compiler: &Compiler, node: Node) -> Option<Reason> {
    let name = if compiler.kind == CompilerKind::Nvrtc { "NVRTC" } else { "ptxas" };
    let subject = format!("{} compiles kernels at run time with {name} {}", consumer.name, compiler.toolkit);
    let with_gpu = node.gpu.and_then(|gpu| against_gpu(consumer, compiler, &subject, gpu));
    let with_driver = node.driver.and_then(|driver| against_driver(consumer, compiler, &subject, driver));
    let gravest = with_driver.into_iter().chain(with_gpu).max_by_key(|reason| reason.severity)?;
    Some(gravest.file(&compiler.toolkit.evidence))
}

/// How grave it is for the user if the compiler is of no use.
fn stake(consumer: &Consumer, compiler: &Compiler) -> Severity {
    match consumer.kind {
        _ if consumer.relies_on == Some(compiler.kind) => Severity::Failure,
        ConsumerKind::Program | ConsumerKind::Library if !consumer.has_own_kernels() => Severity::Unknown,
        _ => Severity::Limit,
    }
}

fn against_gpu(consumer: &Consumer, compiler: &Compiler, subject: &str, gpu: Device) -> Option<Reason> {
    let (toolkit, stake) = (&compiler.toolkit, stake(consumer, compiler));
    let (severity, relation, remedy) = match (has_dropped(toolkit, gpu), gpu.generation) {
        (Some(last), _) => (stake, "no longer supports", format!("install the compiler of CUDA {last} or older")),
        (None, Some(generation)) if toolkit.latest() < generation.first_toolkit => {
            // Frameworks fall back on an older architecture: PTX from NVRTC, or machine code of the same family.
            let falls_back = (consumer.kind == ConsumerKind::Package || consumer.nvrtc_output == Some(Output::Ptx))
                && (compiler.kind == CompilerKind::Nvrtc || !predates_machine_code(toolkit, gpu));
            let remedy = format!("install the compiler of CUDA {} or newer", generation.first_toolkit);
            (if falls_back { Severity::Limit } else { stake }, "is older than", remedy)
        }
        (None, None) => (stake.min(Severity::Unknown), "may be older than", "try it in a short job".into()),
        _ => return None,
    };
    let error = match compiler.kind {
        CompilerKind::Nvrtc => "nvrtc: error: invalid value for --gpu-architecture (-arch)".into(),
        CompilerKind::Ptxas => format!("Value 'sm_{}' is not defined for option 'gpu-name'", gpu.capability.tenths()),
    };
    let message = format!("{subject}, which {relation} {}", gpu.describe());
    Some(Reason::new(severity, Cause::CompilerLacksGpu, message).error(error).remedy(remedy))
}

fn against_driver(consumer: &Consumer, compiler: &Compiler, subject: &str, driver: &DriverVersion) -> Option<Reason> {
    let (offer, version) = (driver.offer(), compiler.toolkit.earliest());
    let (severity, output, error) = match compiler.kind {
        _ if offer.is_lower_bound || version <= offer.cuda => return None,
        _ if version.major > offer.cuda.major => {
            (stake(consumer, compiler), "code", "device kernel image is invalid (200)")
        }
        // Machine code loads on any driver of its major version, and ptxas writes nothing else.
        CompilerKind::Ptxas => return None,
        CompilerKind::Nvrtc if catalogue::release(version).is_some_and(|release| release.ptx <= offer.ptx) => {
            return None;
        }
        CompilerKind::Nvrtc => {
            let severity = match consumer.nvrtc_output {
                Some(Output::Cubin) => return None,
                Some(Output::Ptx) => stake(consumer, compiler).max(Severity::Unknown),
                None => Severity::Limit,
            };
            (severity, "PTX", "the provided PTX was compiled with an unsupported toolchain (222)")
        }
    };
    let message = format!("{subject}, whose {output} is too new for driver {driver} (CUDA {})", offer.cuda);
    let remedy = format!("install the compiler of CUDA {} or older, or use a node with a newer driver", offer.cuda);
    Some(Reason::new(severity, Cause::CompilerNewerThanDriver, message).error(error).remedy(remedy))
}
