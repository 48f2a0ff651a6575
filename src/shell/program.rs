//! Finding and executing programs, for scripts and for the job alike.

use std::ffi::CString;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access, execve};

use super::{Bytes, as_path};

#[derive(Debug, PartialEq, Eq)]
pub enum NotRunnable {
    Missing,
    Directory,
    /// This file was found, but lacks the permission.
    NotExecutable(Bytes),
}

/// The file that a command's name stands for.
pub fn find_program(name: &[u8], search_path: &[u8]) -> Result<Bytes, NotRunnable> {
    let check = |path: Bytes| match as_path(&path).metadata() {
        Err(error) if error.raw_os_error() == Some(libc::EACCES) && path == name => {
            Err(NotRunnable::NotExecutable(path))
        }
        Err(_) => Err(NotRunnable::Missing),
        Ok(file) if file.is_dir() => Err(NotRunnable::Directory),
        Ok(_) if access(as_path(&path), AccessFlags::X_OK).is_err() => Err(NotRunnable::NotExecutable(path)),
        Ok(_) => Ok(path),
    };
    if name.contains(&b'/') {
        return check(name.to_vec());
    }
    let mut failure = NotRunnable::Missing;
    for directory in search_path.split(|&byte| byte == b':') {
        let directory = if directory.is_empty() { b"." } else { directory.strip_suffix(b"/").unwrap_or(directory) };
        match check([directory, b"/", name].concat()) {
            Ok(path) => return Ok(path),
            Err(found @ NotRunnable::NotExecutable(_)) if failure == NotRunnable::Missing => failure = found,
            Err(_) => {}
        }
    }
    Err(failure)
}

/// Replaces this process, giving the program the caller's signal dispositions, and returns only the reason why it
/// could not. As in a shell, a text file with no `#!` line is a script for `/bin/sh`.
pub fn execute(path: &[u8], arguments: &[Bytes], variables: &[(Bytes, Bytes)]) -> Errno {
    let terminated =
        |text: &[u8]| CString::new(text.split(|&byte| byte == 0).next().unwrap_or_default()).unwrap_or_default();
    let mut arguments: Vec<CString> = arguments.iter().map(|argument| terminated(argument)).collect();
    let variables: Vec<CString> =
        variables.iter().map(|(name, value)| terminated(&[&name[..], b"=", value].concat())).collect();
    crate::sys::process::restore_signal_dispositions();
    let Err(errno) = execve(&terminated(path), &arguments, &variables);
    if errno == Errno::ENOEXEC && is_text(path) {
        arguments.splice(..arguments.len().min(1), [c"/bin/sh".into(), terminated(path)]);
        let _ = execve(c"/bin/sh", &arguments, &variables);
    }
    errno
}

fn is_text(path: &[u8]) -> bool {
    use std::io::Read;
    let mut start = Vec::new();
    let outcome = std::fs::File::open(as_path(path)).and_then(|file| file.take(80).read_to_end(&mut start));
    outcome.is_ok() && !start.contains(&0)
}
