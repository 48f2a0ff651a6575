//! Keeps a cache folder within its limit.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

/// An image that nobody has run for this long has usually been rebuilt or deleted.
const LONGEST_UNUSED: Duration = Duration::from_secs(30 * 24 * 3600);

/// Removes files other than `spared`, oldest first, until the others hold at most `limit` bytes. Returns their size.
pub fn trim(folder: &Path, spared: &Path, limit: u64) -> io::Result<u64> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)?.flatten().filter(|entry| entry.path() != spared) {
        if let Ok(status) = entry.metadata() {
            files.push((status.modified()?, status.len(), entry.path()));
        }
    }
    files.sort();
    let mut total: u64 = files.iter().map(|(_, size, _)| size).sum();
    for (modified, size, path) in files {
        let is_stale = modified.elapsed().is_ok_and(|age| age > LONGEST_UNUSED);
        if (total > limit || is_stale) && fs::remove_file(path).is_ok() {
            total -= size;
        }
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn stale_files_go_and_then_the_oldest_but_never_the_spared_one() {
        let folder = tempfile::tempdir().unwrap();
        for (name, days) in [("spared", 90), ("stale", 40), ("old", 2), ("new", 1)] {
            let file = File::create(folder.path().join(name)).unwrap();
            file.set_len(100).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(days * 24 * 3600)).unwrap();
        }
        let spared = folder.path().join("spared");
        assert_eq!(trim(folder.path(), &spared, 1000).unwrap(), 200);
        assert_eq!(trim(folder.path(), &spared, 150).unwrap(), 100);
        assert!(spared.exists() && folder.path().join("new").exists());
    }
}
