//! Chooses between the host's user-mode driver and the image's forward-compatibility libraries.
//!
//! They are used when they are newer than the host's, support its branch and its GPU, and help.

use super::{Node, of_consumers};
use crate::cuda::inspect::{DriverCopy, DriverKind, Facts, Support};
use crate::cuda::rules::{Brand, Cause, DriverVersion, Reason, Severity, Verdict, catalogue};

const MISMATCH: &str = "system has unsupported display driver / cuda driver combination (803)";
const WRONG_GPU: &str = "forward compatibility was attempted on non supported HW (804)";

#[derive(Default)]
pub struct Choice {
    pub reasons: Vec<Reason>,
    /// The version of the libraries that were chosen.
    pub node: Option<DriverVersion>,
    pub compat: Option<usize>,
    pub harmless_drivers: Vec<usize>,
}

/// Libraries that nothing rules out.
struct Candidate {
    index: usize,
    version: DriverVersion,
    /// What is not known about them.
    doubt: Option<String>,
}

pub fn choose(facts: &Facts, host: Node, brand: Option<Brand>) -> Choice {
    let mut choice = Choice { reasons: of_consumers(facts, host), ..Choice::default() };
    let Some(driver) = host.driver else { return choice };
    let (mut candidates, mut notes) = (Vec::new(), Vec::new());
    for (index, copy) in facts.drivers.iter().enumerate() {
        match (&copy.kind, copy.version.as_ref().and_then(|version| version.parse::<DriverVersion>().ok())) {
            (DriverKind::Compat(support), Some(version)) => match examine(support, &version, driver, brand) {
                Ok(doubt) => candidates.push(Candidate { index, version, doubt }),
                Err(note) => notes.push(note.file(&copy.file)),
            },
            _ => notes.extend(covered(copy)),
        }
    }
    choice.harmless_drivers = candidates.iter().map(|candidate| candidate.index).collect();
    let outcomes =
        candidates.into_iter().map(|it| (of_consumers(facts, Node { driver: Some(&it.version), ..host }), it));
    let fails_on_host = Verdict::of(&choice.reasons) == Verdict::Fails;
    // Libraries that may give error 803 or 804 are worth trying only if the host's are sure to fail.
    let helpful = outcomes.filter(|(reasons, candidate)| {
        burden(facts, reasons) < burden(facts, &choice.reasons) && (candidate.doubt.is_none() || fails_on_host)
    });
    if let Some((reasons, candidate)) = helpful.min_by_key(|(reasons, it)| (it.doubt.is_some(), burden(facts, reasons)))
    {
        let reason = in_use(&candidate, driver).file(&facts.drivers[candidate.index].file);
        choice.reasons = [reason].into_iter().chain(reasons).collect();
        (choice.node, choice.compat) = (Some(candidate.version), Some(candidate.index));
    }
    choice.reasons.extend(notes);
    choice
}

/// How much the user-mode driver's age costs.
fn burden(facts: &Facts, reasons: &[Reason]) -> usize {
    let weight = |reason: &Reason| match reason.severity {
        // One program's kernels are all known. Any other job may bring PTX of the image's toolkit.
        _ if reason.cause == Cause::MinorVersionCompatibility && facts.is_about_program => 0,
        Severity::Failure => 1_000_000,
        Severity::Unknown => 10_000,
        Severity::Limit => 1,
        // The fault of one of several programs.
        Severity::Note => 100,
    };
    reasons.iter().filter(|reason| reason.cause.is_lifted_by_newer_driver()).map(weight).sum()
}

/// Says why the libraries must stay unused, or else what is in doubt.
fn examine(
    support: &Support,
    version: &DriverVersion,
    host: &DriverVersion,
    brand: Option<Brand>,
) -> Result<Option<String>, Reason> {
    let unusable = |why: String, error: &str| {
        let message = format!("the image's compat driver {version} stays unused: {why}");
        Err(Reason::new(Severity::Note, Cause::CompatUnusable, message).error(format!("{error}, if it were loaded")))
    };
    if host.is_at_least(version) {
        return unusable(format!("it is no newer than driver {host}"), MISMATCH);
    }
    let branches = branches(support, version);
    if !branches.is_empty() && !branches.contains(&host.branch()) {
        let list: Vec<String> = branches.iter().map(u32::to_string).collect();
        return unusable(format!("it supports branches {}, and not {}", list.join(", "), host.branch()), MISMATCH);
    }
    let is_supported = |brand: Brand| match &support.brands {
        Some(codes) => brand.codes().iter().any(|code| codes.contains(code)),
        None => !matches!(brand, Brand::GeForce | Brand::Titan),
    };
    match brand {
        Some(brand) if !is_supported(brand) => unusable("it does not support this brand of GPU".into(), WRONG_GPU),
        _ if branches.is_empty() => Ok(Some(format!("it does not say whether it supports branch {}", host.branch()))),
        None => Ok(Some("it works on data-centre GPUs but not on GeForce, and this GPU's brand is not known".into())),
        Some(_) => Ok(None),
    }
}

/// The host branches that the libraries work on, if anything says so.
fn branches(support: &Support, version: &DriverVersion) -> Vec<u32> {
    support.branches.clone().unwrap_or_else(|| {
        let cuda = version.offer().cuda;
        let listed = catalogue::release(cuda).filter(|release| release.first_driver.branch() == version.branch());
        let declared = support.declared.iter().filter(|(release, _)| *release == cuda).flat_map(|(_, list)| list);
        let mut branches: Vec<u32> =
            listed.iter().flat_map(|it| &it.compat_branches).chain(declared).copied().collect();
        branches.sort_unstable();
        branches.dedup();
        branches
    })
}

fn in_use(candidate: &Candidate, host: &DriverVersion) -> Reason {
    let using = format!("driver {host} is too old, so gpurun loads the image's compat driver {}", candidate.version);
    match &candidate.doubt {
        None => Reason::new(Severity::Limit, Cause::ForwardCompatibility, format!("{using} (forward compatibility)"))
            .remedy(format!("to do without it, use a node with driver {} or newer", candidate.version.branch())),
        Some(doubt) => Reason::new(Severity::Unknown, Cause::ForwardCompatibility, format!("{using}; {doubt}"))
            .error(format!("{MISMATCH}, or {WRONG_GPU}"))
            .remedy("name the GPU's model, or try it in a short job"),
    }
}

/// A note on a stub or a stale driver that the loader could take for the real one.
fn covered(copy: &DriverCopy) -> Option<Reason> {
    let (what, error) = match (&copy.kind, &copy.version) {
        (DriverKind::Stub, _) if copy.libraries.is_empty() => return None,
        (DriverKind::Stub, _) => ("a stub named libcuda.so.1".into(), "CUDA driver is a stub library (34)"),
        (_, Some(version)) => (format!("a stale copy of driver {version}"), MISMATCH),
        (_, None) => ("a stale copy of the driver".into(), MISMATCH),
    };
    let message = format!("the image has {what}, which gpurun covers with the node's driver");
    let reason = Reason::new(Severity::Note, Cause::DriverInImage, message).file(&copy.file);
    Some(reason.error(format!("{error}, under other runtimes")).remedy("remove it from the image"))
}
