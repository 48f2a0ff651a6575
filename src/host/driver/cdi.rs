//! Container Device Interface specs, as a clue to where the driver lies. Their lists of files go stale with every
//! driver update, so only the folder is taken from them.

use std::path::{Path, PathBuf};

use yaml_rust2::parser::{Event, Parser};

use crate::format::text;
use crate::host::entries;

const MAX_BYTES: u64 = 4 << 20;

pub fn specs() -> impl Iterator<Item = PathBuf> {
    let is_spec = |path: &PathBuf| path.extension().is_some_and(|end| end == "yaml" || end == "yml" || end == "json");
    ["/var/run/cdi", "/etc/cdi"].into_iter().flat_map(entries).filter(is_spec)
}

pub fn libcuda_directories(spec: &Path) -> Vec<PathBuf> {
    let is_small = spec.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() <= MAX_BYTES);
    is_small.then(|| text::read(spec).ok()).flatten().map_or_else(Vec::new, |text| directories_in(&text))
}

/// JSON is YAML too. Reading events, and not a tree, means that aliases are never expanded.
fn directories_in(spec: &str) -> Vec<PathBuf> {
    let mut parser = Parser::new_from_str(spec);
    let mut directories = Vec::new();
    let mut follows_key = false;
    loop {
        match parser.next_token() {
            Ok((Event::StreamEnd, _)) | Err(_) => return directories,
            Ok((Event::Scalar(value, ..), _)) => {
                if let Some((directory, name)) = value.rsplit_once('/')
                    && follows_key
                    && name.starts_with("libcuda.so")
                {
                    directories.push(directory.into());
                }
                follows_key = value == "hostPath";
            }
            Ok(_) => follows_key = false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_folder_of_libcuda_is_read_from_yaml_and_json() {
        let yaml = "kind: nvidia.com/gpu\ncontainerEdits:\n  mounts:\n  - containerPath: /usr/lib/libcuda.so.550.54\n    \
                    hostPath: /opt/my driver/libcuda.so.550.54\n  - hostPath: /opt/bin/nvidia-smi\n";
        let json = r#"{"containerEdits":{"mounts":[{"hostPath":"/opt/my driver/libcuda.so.550.54"}]}}"#;
        for spec in [yaml, json] {
            assert_eq!(directories_in(spec), [Path::new("/opt/my driver")], "{spec}");
        }
        assert!(directories_in("{[").is_empty());
    }
}
