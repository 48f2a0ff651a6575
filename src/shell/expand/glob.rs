//! Matching words against file names.

use std::os::unix::ffi::OsStringExt;

use super::Field;
use crate::shell::pattern::Pattern;
use crate::shell::{Bytes, Outcome, Shell, as_path, shown};

impl Shell {
    pub(super) fn file_names(&self, field: Field) -> Outcome<Vec<Bytes>> {
        if !field.has_wildcard || field.text.len() > libc::PATH_MAX as usize || self.is_on("noglob") {
            return Ok(vec![field.text]);
        }
        match self.glob(&field.pattern)? {
            Some(paths) if !paths.is_empty() => Ok(paths),
            Some(_) if self.is_on("failglob") => {
                Err(self.abandon(format_args!("no file matches {}", shown(&field.text))))
            }
            Some(none) if self.is_on("nullglob") => Ok(none),
            _ => Ok(vec![field.text]),
        }
    }

    /// The paths that match, in order, or `None` if the pattern has no wildcard.
    pub(in crate::shell) fn glob(&self, pattern: &[u8]) -> Outcome<Option<Vec<Bytes>>> {
        self.check_pattern_size(pattern)?;
        let ignores_case = self.is_on("nocaseglob");
        let steps = pattern.split(|&byte| byte == b'/').map(|step| self.pattern(step, ignores_case));
        let steps: Vec<Pattern> = steps.collect::<Outcome<_>>()?;
        if steps.iter().all(|step| step.literal().is_some()) {
            return Ok(None);
        }
        let mut paths = vec![Bytes::new()];
        for (index, step) in steps.iter().enumerate() {
            let mut longer = Vec::new();
            for mut path in paths {
                path.extend((index > 0).then_some(b'/'));
                longer.extend(self.matching_names(&path, step)?.into_iter().map(|name| [&path[..], &name].concat()));
                self.check_size(longer.len() * path.len(), longer.len())?;
            }
            paths = longer;
        }
        if steps.last().is_some_and(|last| last.literal().is_some()) {
            paths.retain(|path| as_path(path).symlink_metadata().is_ok());
        }
        paths.sort_unstable();
        Ok(Some(paths))
    }

    fn matching_names(&self, directory: &[u8], pattern: &Pattern) -> Outcome<Vec<Bytes>> {
        if let Some(name) = pattern.literal() {
            return Ok(vec![name]);
        }
        self.check_time()?;
        let shows_hidden = pattern.starts_with_dot() || self.is_on("dotglob");
        let mut names = Vec::new();
        for entry in
            as_path(if directory.is_empty() { b"." } else { directory }).read_dir().into_iter().flatten().flatten()
        {
            let name = entry.file_name().into_vec();
            if (shows_hidden || !name.starts_with(b".")) && self.matches(pattern, &name)? {
                names.push(name);
                self.check_size(0, names.len())?;
            }
        }
        Ok(names)
    }
}
