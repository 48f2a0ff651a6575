//! What to install so that every target is served, or why nothing would serve them all.

use std::collections::BTreeSet;

use super::catalogue::{self, GENERATIONS, Generation, RELEASES};
use super::components::Component;
use super::runtime::FIRST_WITH_MINOR_COMPATIBILITY;
use super::{Cause, DriverVersion, Reason, Severity, Target};
use crate::cuda::inspect::{Consumer, ConsumerKind, Holder, Kernels, Output};
use crate::format::fatbin::Version;

const BUILDS: &str = include_str!("data/builds.tsv");
/// cuDNN has no code for older GPUs from this release on (its release notes).
const CUDNN_NEEDS: (Version, &str) = (Version::new(7, 5), "9.11");

/// What all the targets of one check ask of a build.
#[derive(Clone, Debug, Default)]
pub struct Demands {
    capabilities: BTreeSet<Version>,
    /// The release that the oldest driver offers.
    offered: Option<Version>,
    count: usize,
    has_arm: bool,
}

/// No build helps a node whose driver does not support its GPU.
pub fn driver_supports(generation: Option<&Generation>, driver: Option<&DriverVersion>) -> bool {
    generation.zip(driver).is_none_or(|(generation, driver)| {
        (generation.first_branch.unwrap_or(0)..=generation.last_branch.unwrap_or(u32::MAX)).contains(&driver.branch())
    })
}

impl Demands {
    pub fn of<'a>(targets: impl IntoIterator<Item = &'a Target>) -> Demands {
        let mut demands = Demands::default();
        let is_usable = |target: &&Target| {
            let generation = target.gpu.as_ref().and_then(|gpu| catalogue::generation(gpu.capability?));
            driver_supports(generation, target.driver.as_ref())
        };
        for target in targets.into_iter().filter(|target| !target.is_amd()).filter(is_usable) {
            demands.capabilities.extend(target.gpu.as_ref().and_then(|gpu| gpu.capability));
            let offer = target.driver.as_ref().map(|driver| driver.offer()).filter(|offer| !offer.is_lower_bound);
            demands.offered = demands.offered.into_iter().chain(offer.map(|offer| offer.cuda)).min();
            demands.has_arm |= target.processor() == Some("arm64");
            demands.count += 1;
        }
        demands
    }

    fn all(&self) -> &'static str {
        if self.count > 1 { "every target" } else { "this target" }
    }

    /// Machine code runs by minor-version compatibility, and PTX does not.
    fn drivers_run(&self, release: Version, needs_ptx: bool) -> bool {
        self.offered.is_none_or(|offered| {
            release <= offered
                || !needs_ptx && release.major == offered.major && release.major >= FIRST_WITH_MINOR_COMPATIBILITY
        })
    }

    /// The first and the last release of CUDA that suit every driver and GPU.
    fn releases(&self, needs_ptx: bool) -> Option<(Version, Version)> {
        let compiles_for = |release: Version, gpu: &Version| {
            let mut family = GENERATIONS.iter().filter(|it| it.capability.major == gpu.major && it.capability <= *gpu);
            family.any(|it| it.first_toolkit <= release && it.last_toolkit.is_none_or(|last| release <= last))
        };
        let releases = RELEASES.iter().map(|release| release.version);
        let suitable: Vec<Version> = releases
            .filter(|&it| self.drivers_run(it, needs_ptx) && self.capabilities.iter().all(|gpu| compiles_for(it, gpu)))
            .collect();
        Some((*suitable.first()?, *suitable.last()?))
    }

    fn architectures(&self) -> String {
        self.capabilities.iter().map(|it| format!("sm_{}", it.tenths())).collect::<Vec<_>>().join(", ")
    }

    /// `None` if the table lacks the package, and `Some(None)` if none of its builds suits.
    fn published_build(&self, module: &str) -> Option<Option<(Version, &'static str)>> {
        let rows = catalogue::rows::<5>(BUILDS);
        let builds: Vec<[&str; 5]> = rows.filter(|[name, ..]| *name == module && !self.has_arm).collect();
        let has_code = |list: &str, gpu: &Version| {
            list.split(' ').any(|name| {
                let built = Version::from_tenths(name.trim_end_matches('a').parse().expect("a test reads the table"));
                built == *gpu || !name.ends_with('a') && built.major == gpu.major && built < *gpu
            })
        };
        let mut suitable = builds.iter().filter(|[_, cuda, code, ..]| {
            self.drivers_run(catalogue::version(cuda), false) && self.capabilities.iter().all(|gpu| has_code(code, gpu))
        });
        let best = suitable.next().map(|[_, cuda, _, command, _]| (catalogue::version(cuda), *command));
        (!builds.is_empty()).then_some(best)
    }

    /// Replaces a remedy that thinks of one target alone.
    pub fn advise(&self, consumer: &Consumer, reason: &mut Reason) {
        use Cause::*;
        let is_about_build = matches!(
            reason.cause,
            DriverTooOld
                | GpuUnsupportedByToolkit
                | NoKernelCode
                | PtxTooNew
                | CompilerLacksGpu
                | CompilerNewerThanDriver
        );
        // A file that has only some kernels as PTX may be of the very build that the table would name.
        let is_in_part = reason.cause == PtxTooNew && reason.severity == Severity::Unknown;
        if !is_about_build || is_in_part || self.count == 0 || reason.severity < Severity::Unknown {
            return;
        }
        let is_vendors = |it: &&Kernels| it.holder == Holder::Vendor && Some(&it.file) == reason.file.as_ref();
        let library =
            consumer.kernels.iter().find(is_vendors).and_then(|it| Component::of(it.file.file_name()?.to_str()?));
        let needs_ptx = matches!(reason.cause, PtxTooNew | CompilerNewerThanDriver);
        let is_packaged = consumer.kind == ConsumerKind::Package || consumer.is_from_conda;
        let is_old_gpu = self.capabilities.first().is_some_and(|oldest| *oldest < CUDNN_NEEDS.0);
        let is_cudnn = library.is_some_and(|it| it.stem == "cudnn") && is_old_gpu && reason.cause == NoKernelCode;
        reason.remedy = match library {
            Some(cudnn) if is_cudnn => Some(install(consumer, cudnn, &format!("<{}", CUDNN_NEEDS.1))),
            _ if is_packaged => Some(self.build_of(consumer, needs_ptx)),
            _ if self.count > 1 => reason.remedy.take().map(|own| format!("{own}; {}", self.any_build(false))),
            _ => return,
        };
    }

    fn build_of(&self, consumer: &Consumer, needs_ptx: bool) -> String {
        let published = consumer.module.as_deref().and_then(|module| self.published_build(module));
        match (published, self.releases(needs_ptx)) {
            (Some(Some((release, command))), _) if !consumer.is_from_conda => {
                let compiler = self.compiler_bound(consumer, release).map(|bound| format!(" {bound}"));
                format!("for {}: {command}{}", self.all(), compiler.unwrap_or_default())
            }
            (Some(None), Some(_)) if !consumer.is_from_conda => {
                format!(
                    "no published build of {} that gpurun knows suits {}; {}",
                    consumer.name,
                    self.all(),
                    self.any_build(false)
                )
            }
            (_, Some((first, last))) => {
                let name = consumer.module.as_deref().unwrap_or("its package");
                let (range, code) = (format!("CUDA {first} to {last}"), self.with_code());
                if consumer.is_from_conda {
                    let name = if name == "torch" { "pytorch" } else { name };
                    format!("for {}: install {name} with conda's 'cuda-version>={first},<={last}'{code}", self.all())
                } else {
                    format!("for {}: install a wheel of {name} for {range}{code}, or build one", self.all())
                }
            }
            (_, None) => self.any_build(needs_ptx),
        }
    }

    /// pip brings the last NVRTC of a major release, whose PTX an older driver of that release refuses.
    fn compiler_bound(&self, consumer: &Consumer, release: Version) -> Option<String> {
        let offered = self.offered.filter(|offered| offered.major == release.major)?;
        let wheel = wheel(Component::of("libnvrtc")?, offered.major);
        (consumer.nvrtc_output == Some(Output::Ptx))
            .then(|| format!("'{wheel}<{}.{}'", offered.major, offered.minor + 1))
    }

    fn with_code(&self) -> String {
        if self.capabilities.is_empty() { String::new() } else { format!(", with code for {}", self.architectures()) }
    }

    fn any_build(&self, needs_ptx: bool) -> String {
        match (self.releases(needs_ptx), self.offered) {
            (Some((first, last)), _) => {
                format!("{} needs a build for CUDA {first} to {last}{}", self.all(), self.with_code())
            }
            (None, offered) => {
                let driver = offered.map_or(String::new(), |it| format!(" and runs on a driver for CUDA {it}"));
                format!(
                    "no build suits {}: no CUDA release has {}{driver}; use an image for each kind of node",
                    self.all(),
                    self.architectures()
                )
            }
        }
    }
}

/// The command that brings one of NVIDIA's libraries. `bound` limits its version.
pub fn install(consumer: &Consumer, component: &Component, bound: &str) -> String {
    let quoted = |name: String| if bound.is_empty() { name } else { format!("'{name}{bound}'") };
    let of_missing = consumer.missing.iter().find_map(|library| Component::release_of(&library.soname));
    let major = of_missing.or(consumer.toolkit.as_ref().map(|toolkit| toolkit.major)).unwrap_or(12);
    if consumer.is_from_conda {
        format!("conda install -c conda-forge {}", quoted(component.conda.into()))
    } else {
        format!("pip install {}", quoted(wheel(component, major)))
    }
}

/// From CUDA 13 on, the toolkit's own wheels have the release in their version and not in their name.
fn wheel(component: &Component, major: u32) -> String {
    if major < 13 || ["cudnn", "nccl"].contains(&component.stem) {
        format!("{}-cu{major}", component.wheel)
    } else {
        component.wheel.to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_published_build_is_chosen_for_some_target() {
        for [module, cuda, code, command, source] in catalogue::rows::<5>(BUILDS) {
            let capabilities =
                code.split(' ').map(|it| Version::from_tenths(it.trim_end_matches('a').parse().unwrap()));
            let offered = Some(catalogue::version(cuda));
            let demands = Demands { capabilities: capabilities.collect(), offered, ..Demands::default() };
            assert_eq!(demands.published_build(module).flatten().map(|it| it.1), Some(command));
            assert!(!source.is_empty());
        }
    }
}
