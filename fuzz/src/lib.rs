//! What the fuzz targets share. Errors are fine; a panic, a hang or a large allocation is a finding.

use std::io::Write;
use std::ops::ControlFlow;
use std::sync::Arc;

use gpurun::{Kind, Region, Tree};

/// A damaged tree may have cycles.
const MAX_NODES: usize = 64;

pub fn region(bytes: &[u8]) -> Region {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Region { file: Arc::new(file), start: 0, length: bytes.len() as u64 }
}

/// Asks a tree everything that the image server would, and holds it to its promises.
pub fn explore(tree: &dyn Tree) {
    let (mut pending, mut buffer) = (vec![tree.root()], vec![0; 9000]);
    for _ in 0..MAX_NODES {
        let Some(id) = pending.pop() else { break };
        let Ok(attributes) = tree.attributes(id) else { continue };
        let _ = tree.xattrs(id);
        match attributes.kind {
            Kind::Directory => drop(tree.list(id, 0, &mut |entry| {
                let name = entry.name.as_encoded_bytes();
                assert!(!matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0));
                let _ = tree.lookup(id, entry.name);
                pending.push(entry.id);
                if pending.len() < MAX_NODES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })),
            Kind::Symlink => drop(tree.read_link(id)),
            Kind::File => {
                for offset in [0, attributes.size / 2, attributes.size.saturating_sub(1)] {
                    if let Ok(count) = tree.read_at(id, offset, &mut buffer) {
                        assert_eq!(count as u64, (attributes.size - offset).min(buffer.len() as u64));
                    }
                }
            }
            _ => {}
        }
    }
}
