//! The processor and the maker of the GPU, against what the software was built for.

use std::path::Path;

use super::{Cause, Reason, Severity, Target};
use crate::cuda::inspect::{Consumer, Facts};
use crate::image::architecture::describe;

/// An image without a shell has the processor of its first program.
pub fn of_image(facts: &Facts, target: &Target) -> Option<Reason> {
    let own = facts.architecture.or_else(|| facts.consumers.iter().find_map(|it| Some(it.architecture.as_ref()?.0)))?;
    let node = target.processor().filter(|node| *node != own)?;
    let message = format!("the image is for {}, and the node's processor is {}", describe(own), describe(node));
    let reason = Reason::new(Severity::Failure, Cause::WrongArchitecture, message).error("Exec format error");
    Some(reason.remedy(format!("build the image for {node}; `gpurun pull --arch {node}` fetches one from a registry")))
}

pub fn of_consumer(consumer: &Consumer, image: Option<&str>) -> Option<Reason> {
    let (own, file) = consumer.architecture.as_ref()?;
    of_binary(Severity::Failure, own, file, image?)
}

pub fn of_binary(severity: Severity, own: &str, file: &Path, image: &str) -> Option<Reason> {
    let name = file.file_name().unwrap_or_default().display();
    let message = format!("{name} is for {}, and the image is for {}", describe(own), describe(image));
    let reason = Reason::new(severity, Cause::WrongArchitecture, message).file(file);
    let is_foreign = own != image && (own, image) != ("386", "amd64");
    is_foreign.then(|| reason.remedy(format!("install its build for {}", describe(image))))
}

/// gpurun does not read AMD's kernel code.
pub fn on_amd(facts: &Facts, gpu: &str) -> Option<Reason> {
    match (facts.rocm_builds.first(), facts.consumers.first()) {
        (Some(build), _) => {
            let message = format!("{}, and gpurun cannot tell whether it has code for {gpu}", build.text);
            Some(
                Reason::new(Severity::Unknown, Cause::OtherMaker, message)
                    .file(&build.file)
                    .remedy("try it in a short job"),
            )
        }
        (None, Some(consumer)) => {
            let message = format!("{} is a CUDA build, for NVIDIA's GPUs, and {gpu} is AMD's", consumer.name);
            let reason = Reason::new(Severity::Failure, Cause::OtherMaker, message).file(&consumer.file);
            Some(reason.remedy("use a ROCm build for this target"))
        }
        (None, None) => None,
    }
}

/// Software that has a backend for each maker is judged by its CUDA alone.
pub fn on_nvidia(facts: &Facts) -> impl Iterator<Item = Reason> {
    let is_alone =
        |file: &Path| facts.consumers.is_empty() || file.ends_with("version.py") || file.ends_with("build_info.py");
    facts.rocm_builds.iter().filter(move |build| is_alone(&build.file)).map(|build| {
        let message = format!("{}, for AMD's GPUs, and this target's is NVIDIA's", build.text);
        Reason::new(Severity::Note, Cause::OtherMaker, message)
            .file(&build.file)
            .remedy("use a CUDA build for this target")
    })
}
