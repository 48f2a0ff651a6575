//! One file's kernel code against the GPU and the driver.

use std::collections::BTreeSet;

use super::runtime::NO_KERNEL_IMAGE;
use super::{Device, Node};
use crate::cuda::inspect::{Consumer, Holder, Kernels, Remark};
use crate::cuda::rules::catalogue;
use crate::cuda::rules::{Cause, DriverVersion, Offer, Reason, Severity};
use crate::format::fatbin::{Code, Compression, Entry, Variant, Version, is_for_one_generation};

/// The first release whose driver unpacks zstd.
const FIRST_WITH_ZSTD: Version = Version::new(12, 4);
/// A program with this many containers has a library linked in.
const LIBRARY_SIZED: usize = 64;
/// One usable container among so many that were built for several other generations is a stray one.
const STRAY_SHARE: usize = 20;
const IN_PART: &str = "that is so in the part that was read";

/// What the driver makes of one container: it takes machine code if any suits, and else compiles PTX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fit {
    MachineCode(Entry),
    Jit(Entry),
    PtxTooNew(Version),
    CompressionTooNew,
    Nothing,
}

fn fit(entries: &[Entry], gpu: Version, offer: Option<Offer>) -> Fit {
    let suitable = entries.iter().filter(|entry| entry.suits(gpu));
    let is_too_new = |entry: &Entry| matches!((entry.code, offer), (Code::Ptx { isa }, Some(offer)) if isa > offer.ptx);
    let chosen = suitable.max_by_key(|entry| (entry.code == Code::Sass, !is_too_new(entry), entry.capability));
    let Some(&entry) = chosen else { return Fit::Nothing };
    match entry.code {
        Code::Ptx { isa } if is_too_new(&entry) => Fit::PtxTooNew(isa),
        _ if entry.compression == Compression::Zstd && offer.is_some_and(|it| it.cuda < FIRST_WITH_ZSTD) => {
            Fit::CompressionTooNew
        }
        Code::Ptx { .. } => Fit::Jit(entry),
        Code::Sass => Fit::MachineCode(entry),
    }
}

/// The fits of all of a file's containers.
#[derive(Default)]
struct Tally {
    machine_code: usize,
    jit: usize,
    /// Entries that were chosen.
    best_machine_code: Option<Entry>,
    best_ptx: Option<Entry>,
    /// Containers that only a newer driver could use, and the last such fit.
    held_back: usize,
    obstacle: Option<Fit>,
    /// Containers for other GPUs: of `a` and `f` code, of one generation, and of several.
    specific: usize,
    narrow: usize,
    broad: usize,
}

impl Tally {
    fn of(kernels: &Kernels, gpu: Version, offer: Option<Offer>) -> Tally {
        let mut tally = Tally::default();
        for (entries, count) in kernels.containers_for(gpu) {
            *match fit(entries, gpu, offer) {
                Fit::MachineCode(entry) => {
                    let both = tally.best_machine_code.into_iter().chain([entry]);
                    tally.best_machine_code = both.max_by_key(|it| (it.variant == Variant::Plain, it.capability));
                    &mut tally.machine_code
                }
                Fit::Jit(entry) => {
                    tally.best_ptx = tally.best_ptx.max(Some(entry));
                    &mut tally.jit
                }
                Fit::Nothing if entries.iter().all(|entry| entry.variant != Variant::Plain) => &mut tally.specific,
                Fit::Nothing if is_for_one_generation(entries) => &mut tally.narrow,
                Fit::Nothing => &mut tally.broad,
                obstacle => {
                    tally.obstacle = Some(obstacle);
                    &mut tally.held_back
                }
            } += count;
        }
        tally
    }

    fn usable(&self) -> usize {
        self.machine_code + self.jit
    }

    fn total(&self) -> usize {
        self.usable() + self.held_back + self.specific + self.narrow + self.broad
    }

    /// Whether kernels without code for this GPU may well be launched on it. Libraries keep containers for single
    /// architectures, and choose among them by GPU.
    fn has_gaps(&self, holder: Holder) -> bool {
        let has_own_code = self.machine_code > 0;
        match holder {
            Holder::Vendor => !has_own_code && self.usable() < self.total(),
            Holder::Program if self.total() < LIBRARY_SIZED => self.held_back + self.narrow + self.broad > 0,
            _ => {
                self.held_back * 10 > self.usable()
                    || self.broad + if has_own_code { 0 } else { self.narrow } > self.usable()
            }
        }
    }

    /// Whether enough is compiled at the first start for the user to notice.
    fn needs_jit(&self, holder: Holder) -> bool {
        match holder {
            Holder::Vendor => self.machine_code == 0,
            _ => self.jit * 10 > self.machine_code,
        }
    }
}

pub fn reason(consumer: &Consumer, kernels: &Kernels, node: Node) -> Option<Reason> {
    if let Some(text) = kernels.damage.clone() {
        return Some(super::unreadable(Severity::Unknown, &Remark { file: kernels.file.clone(), text }));
    }
    let gpu = node.gpu.filter(|gpu| kernels.read_for.as_ref().is_none_or(|gpus| gpus.contains(&gpu.capability)))?;
    let tally = Tally::of(kernels, gpu.capability, node.driver.map(DriverVersion::offer));
    let name = kernels.file.file_name().unwrap_or_default().display().to_string();
    let is_refused = |ptx: &Entry| {
        let first = consumer.ptx_fails_from.filter(|_| kernels.holder != Holder::Vendor);
        first.is_some_and(|first| ptx.capability < first && first <= gpu.capability)
    };
    let reason = if tally.usable() == 0 {
        let reason = fault(kernels, &tally, &name, gpu, node.driver);
        match (kernels.is_partial, kernels.is_loose) {
            (false, false) => reason,
            (true, _) => doubt(reason, IN_PART),
            (_, true) => doubt(reason, "it may load other code as it runs"),
        }
    } else if let Some(ptx) = tally.best_ptx.filter(|ptx| tally.machine_code == 0 && is_refused(ptx)) {
        let message =
            format!("{name} has only PTX ({ptx}) for {}, which {} cannot load there", gpu.describe(), consumer.name);
        Reason::new(Severity::Failure, Cause::NoKernelCode, message).error("a PTX JIT compilation failed (218)")
    } else if tally.has_gaps(kernels.holder) {
        let lacking =
            format!("{} of the {} groups of kernels in {name}", tally.total() - tally.usable(), tally.total());
        let message = format!("{lacking} cannot run on {}, and the job may or may not launch them", gpu.describe());
        let fault = fault(kernels, &tally, &name, gpu, node.driver);
        let cause = if tally.obstacle.is_some() { fault.cause } else { Cause::PartialKernelCode };
        // A stray source file that was built for nvcc's default architecture does not make a library usable.
        let is_stray = tally.broad > STRAY_SHARE * tally.usable() && kernels.holder != Holder::Vendor;
        if is_stray && !kernels.is_loose {
            let reason = Reason { message: format!("{lacking} cannot run on {}", gpu.describe()), ..fault };
            if kernels.is_partial { doubt(reason, IN_PART) } else { reason }
        } else {
            Reason { severity: Severity::Unknown, cause, message, ..fault }
        }
    } else if let Some(ptx) = tally.best_ptx.filter(|_| tally.needs_jit(kernels.holder)) {
        let message =
            format!("{name} lacks machine code for {}, so the driver compiles its PTX ({ptx})", gpu.describe());
        Reason::new(Severity::Limit, Cause::Jit, format!("{message}: this JIT makes the first start slow"))
            .remedy(rebuild(kernels.holder, gpu))
    } else {
        let entry = tally.best_machine_code.filter(|_| kernels.holder != Holder::Vendor)?;
        Reason::new(Severity::Note, Cause::Fits, format!("{name} has machine code ({entry}) for {}", gpu.describe()))
    };
    Some(reason.file(&kernels.file))
}

fn doubt(reason: Reason, why: &str) -> Reason {
    Reason { severity: Severity::Unknown, message: format!("{}; {why}", reason.message), ..reason }
}

/// Why the containers that cannot be used cannot.
fn fault(kernels: &Kernels, tally: &Tally, name: &str, gpu: Device, driver: Option<&DriverVersion>) -> Reason {
    let (device, rebuild) = (gpu.describe(), rebuild(kernels.holder, gpu));
    match (tally.obstacle, driver) {
        (Some(Fit::PtxTooNew(isa)), Some(driver)) => {
            let offer = driver.offer();
            let severity = if offer.is_lower_bound { Severity::Unknown } else { Severity::Failure };
            let knows = if offer.is_lower_bound { "is only known to compile" } else { "compiles only up to" };
            let message =
                format!("{name} has only PTX {isa} for {device}, and driver {driver} {knows} PTX {}", offer.ptx);
            let needed =
                catalogue::release_of_ptx(isa).map(|release| format!("driver {} or newer", release.first_driver));
            Reason::new(severity, Cause::PtxTooNew, message)
                .error("the provided PTX was compiled with an unsupported toolchain (222)")
                .remedy(format!("{rebuild}, or use a node with {}", needed.as_deref().unwrap_or("a newer driver")))
        }
        (Some(_), Some(driver)) => {
            let message =
                format!("{name} has its code for {device} compressed with zstd, which driver {driver} cannot read");
            let needed = catalogue::release(FIRST_WITH_ZSTD).map_or(String::new(), |it| it.first_driver.to_string());
            Reason::new(Severity::Failure, Cause::CompressionTooNew, message)
                .error("device kernel image is invalid (200)")
                .remedy(format!("use a node with driver {needed} or newer, or build with --compress-mode=speed"))
        }
        _ => {
            let entries: BTreeSet<_> = kernels
                .containers
                .keys()
                .flatten()
                .map(|it| (it.code != Code::Sass, it.capability, it.to_string()))
                .collect();
            let built_for: Vec<String> = entries.into_iter().map(|(_, _, name)| name).collect();
            let message = format!("{name} has no kernel code for {device}, only {}", built_for.join(", "));
            Reason::new(Severity::Failure, Cause::NoKernelCode, message)
                .error(NO_KERNEL_IMAGE)
                .remedy(format!("{rebuild}, or use another GPU"))
        }
    }
}

fn rebuild(holder: Holder, gpu: Device) -> String {
    let number = gpu.capability.tenths();
    let toolkits = match gpu.generation.map(|it| (it.first_toolkit, it.last_toolkit)) {
        Some((first, Some(last))) => format!(" (CUDA {first} to {last})"),
        Some((first, None)) => format!(" (CUDA {first} or newer)"),
        None => String::new(),
    };
    match holder {
        Holder::Program => format!("build with -gencode arch=compute_{number},code=sm_{number}{toolkits}"),
        _ => format!("install a build for sm_{number}{toolkits}"),
    }
}
