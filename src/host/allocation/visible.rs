//! Reads `CUDA_VISIBLE_DEVICES` by CUDA's own rules, which are laxer in places and stricter in others than they look.

use crate::host::devices::Gpu;

/// What schedulers and people write to hide every GPU. To CUDA they are just invalid.
const SPELLINGS_OF_NONE: [&str; 6] = ["", "-1", "none", "void", "NoDevFiles", "10000"];

/// A GPU or a MIG instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// What selects it in `CUDA_VISIBLE_DEVICES`. An index stays an index: some programs read no UUIDs.
    pub name: String,
    /// Its GPU's place among those that open. A MIG name, or a UUID that procfs lacks, does not tell it.
    pub index: Option<usize>,
}

impl Device {
    pub fn numbered(index: usize) -> Device {
        Device { name: index.to_string(), index: Some(index) }
    }

    pub fn is_mig(&self) -> bool {
        self.name.starts_with("MIG-")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// CUDA ignores this entry and all that follow.
    NoSuchGpu(String),
    /// CUDA then finds no GPU at all.
    Repeated(String),
}

/// The devices that CUDA will see, in its order, and the mistake that cut the list short.
pub fn read(value: &str, gpus: &[Gpu]) -> (Vec<Device>, Option<Fault>) {
    let mut devices: Vec<Device> = Vec::new();
    for entry in value.split(',').map(str::trim) {
        let Some(device) = read_entry(entry, gpus) else {
            return (devices, (!means_none(entry)).then(|| Fault::NoSuchGpu(entry.into())));
        };
        if devices.contains(&device) {
            return (Vec::new(), Some(Fault::Repeated(entry.into())));
        }
        // One GPU may be named both by its index and by its UUID.
        if device.is_mig() || device.index.is_none() || devices.iter().all(|known| known.index != device.index) {
            devices.push(device);
        }
    }
    (devices, None)
}

pub fn means_none(entry: &str) -> bool {
    SPELLINGS_OF_NONE.iter().any(|none| none.eq_ignore_ascii_case(entry))
}

pub fn read_entry(entry: &str, gpus: &[Gpu]) -> Option<Device> {
    let named = |index| Device { name: entry.into(), index };
    if let Some(instance) = entry.strip_prefix("MIG-") {
        return match instance.strip_prefix("GPU-").and_then(|rest| rest.split('/').next()) {
            Some(parent) => find_uuid(parent, gpus).map(named),
            None => (!instance.is_empty() && !gpus.is_empty()).then(|| named(None)),
        };
    }
    if let Some(uuid) = entry.strip_prefix("GPU-") {
        return find_uuid(uuid, gpus).map(named);
    }
    if entry.as_bytes().get(8) == Some(&b'-') {
        return find_uuid(entry, gpus).map(named);
    }
    // As in `strtol`, whatever follows the digits is ignored.
    let digits =
        entry.strip_prefix('+').unwrap_or(entry).split(|character: char| !character.is_ascii_digit()).next()?;
    digits.parse().ok().filter(|&index| index < gpus.len()).map(Device::numbered)
}

/// `Some(None)` if it may be one of the GPUs whose UUID is not known.
fn find_uuid(prefix: &str, gpus: &[Gpu]) -> Option<Option<usize>> {
    if prefix.is_empty() {
        return None;
    }
    let wanted = format!("gpu-{}", prefix.to_ascii_lowercase());
    let is_match = |gpu: &Gpu| gpu.uuid.as_ref().is_some_and(|uuid| uuid.to_ascii_lowercase().starts_with(&wanted));
    let matches: Vec<usize> = (0..gpus.len()).filter(|&index| is_match(&gpus[index])).collect();
    match matches[..] {
        [only] => Some(Some(only)),
        [] if gpus.iter().any(|gpu| gpu.uuid.is_none()) => Some(None),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUID: &str = "GPU-8f3a11aa-0c2d-4e5f-a1b2-c3d4e5f60718";

    fn gpus(uuids: &[&str]) -> Vec<Gpu> {
        uuids.iter().map(|&uuid| Gpu { uuid: Some(uuid.into()), ..Gpu::default() }).collect()
    }

    /// Each value was tried on a node with one H100.
    #[test]
    fn values_are_read_as_cuda_reads_them() {
        let one = gpus(&[UUID]);
        let upper = UUID.to_ascii_uppercase();
        let (after, before) = (format!("0,{UUID}"), format!("{UUID},0"));
        let by_index = ["0", "0,1", "0,-1", "0,", " 0", "0 ", "+0", "00", "0abc", "0;1"];
        for value in by_index.into_iter().chain([UUID, "GPU-8f3a", &UUID[4..], &upper, &after, &before]) {
            let indices: Vec<_> = read(value, &one).0.iter().map(|device| device.index).collect();
            assert_eq!(indices, [Some(0)], "{value:?}");
        }
        let lower = UUID.to_ascii_lowercase();
        for value in ["", "1", "1,0", "-1", ",0", "\"0\"", "all", "none", "NoDevFiles", "GPU-", &lower, "0,0"] {
            assert_eq!(read(value, &one).0, [], "{value:?}");
        }
    }

    #[test]
    fn only_mistakes_are_faults() {
        let two = gpus(&[UUID, "GPU-8f3b0000-0000"]);
        let missing = |entry: &str| Some(Fault::NoSuchGpu(entry.into()));
        let cases = [
            ("1,0", None),
            ("0,-1", None),
            ("NoDevFiles", None),
            ("10000", None),
            ("MIG-5c89852c-d268-5d2a,MIG-77aa852c-d268-5d2a", None),
            ("MIG-GPU-8f3a11aa/1/0,MIG-GPU-8f3a11aa/2/0", None),
            ("MIG-GPU-ffff/1/0", missing("MIG-GPU-ffff/1/0")),
            ("0,2", missing("2")),
            ("all", missing("all")),
            ("GPU-8f3", missing("GPU-8f3")),
            ("99999999999999999999999", missing("99999999999999999999999")),
            ("1,01", Some(Fault::Repeated("01".into()))),
        ];
        for (value, fault) in cases {
            assert_eq!(read(value, &two).1, fault, "{value:?}");
        }
    }

    #[test]
    fn a_uuid_is_believed_where_procfs_has_none() {
        assert_eq!(read(UUID, &[Gpu::default()]), (vec![Device { name: UUID.into(), index: None }], None));
    }
}
