//! `%files`: copies as `cp -r` does. Links on the host are followed; links below a stage's folder are kept as links.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::parse::FileCopy;
use super::sandbox::Sandbox;
use super::sources;
use crate::report::{self, message};

const MAX_DEPTH: usize = 512;

/// `origin` is the stage to copy from. `workspace` is left out, in case the source holds it.
pub fn copy(line: &FileCopy, origin: Option<&Sandbox>, image: &Sandbox, workspace: &Path) -> Result<()> {
    let locate = |path: &Path| origin.map_or_else(|| Ok(Path::new(".").join(path)), |origin| origin.locate(path));
    let is_there = |path: &Path| locate(path).is_ok_and(|path| path.exists());
    // A name that exists stands for itself, whatever it holds.
    let words =
        if is_there(line.source.as_ref()) { vec![PathBuf::from(&line.source)] } else { sources::words(&line.source)? };
    let mut sources = Vec::new();
    for word in words {
        ensure!(!word.as_os_str().is_empty(), "{} stands for an empty path", line.source);
        let found = if is_there(&word) { vec![word.clone()] } else { sources::matches(&word, &locate) };
        match origin {
            _ if !found.is_empty() => sources.extend(found),
            Some(_) => bail!("{} is not in that stage", word.display()),
            None => {
                bail!(message!("{} is not on the host", word.display()).hint("paths start at the current directory"))
            }
        }
    }
    let workspace = workspace.metadata()?;
    let mut copier = Copier {
        image,
        follows_links: origin.is_none(),
        workspace: (workspace.dev(), workspace.ino()),
        ancestors: Vec::new(),
    };
    for source in &sources {
        let target = match &line.target {
            None => Path::new("/").join(source),
            // `folder/.` stands for what is in the folder.
            Some(target) if line.source.ends_with("/.") => target.into(),
            Some(target) if target.ends_with('/') || sources.len() > 1 || image.locate(target)?.is_dir() => {
                Path::new(target).join(source.file_name().unwrap_or_default())
            }
            Some(target) => target.into(),
        };
        report::note(format_args!("copying {} to {}", source.display(), target.display()));
        let outcome = copier.copy(&locate(source)?, &target);
        outcome.with_context(|| format!("cannot copy {} to {}", source.display(), target.display()))?;
    }
    Ok(())
}

struct Copier<'a> {
    image: &'a Sandbox,
    follows_links: bool,
    workspace: (u64, u64),
    /// The folders being copied, by device and inode.
    ancestors: Vec<(u64, u64)>,
}

impl Copier<'_> {
    fn copy(&mut self, source: &Path, target: &Path) -> Result<()> {
        let unreadable = || format!("cannot read {}", source.display());
        let own = source.symlink_metadata().with_context(unreadable)?;
        // A link that leads nowhere can only be copied as a link.
        let metadata = if self.follows_links { source.metadata().unwrap_or(own) } else { own };
        let identity = (metadata.dev(), metadata.ino());
        if metadata.is_symlink() {
            let link =
                self.image.locate(target.parent().unwrap_or(target))?.join(target.file_name().unwrap_or_default());
            let _ = fs::remove_file(&link);
            symlink(fs::read_link(source)?, link)?;
        } else if metadata.is_file() {
            let mut file = self.image.create(target, metadata.mode() & 0o777)?;
            io::copy(&mut File::open(source).with_context(unreadable)?, &mut file)?;
            // Python's compiled files and make both go by these times.
            file.set_modified(metadata.modified()?)?;
        } else if !metadata.is_dir() {
            report::warning(format_args!("{} is left out: it is a device, a socket or a pipe", source.display()));
        } else if self.ancestors.contains(&identity) || self.ancestors.len() >= MAX_DEPTH {
            bail!("{} leads back to a folder above it, or lies more than {MAX_DEPTH} deep", source.display());
        } else if identity != self.workspace {
            let folder = self.image.locate(target)?;
            let is_new = !folder.exists();
            fs::create_dir_all(&folder)?;
            self.ancestors.push(identity);
            for entry in fs::read_dir(source).with_context(unreadable)? {
                let name = entry?.file_name();
                self.copy(&source.join(&name), &target.join(&name))?;
            }
            self.ancestors.pop();
            if is_new {
                fs::set_permissions(folder, PermissionsExt::from_mode(metadata.mode() & 0o755 | 0o700))?;
            }
        }
        Ok(())
    }
}
