//! Finds out whether any process of the job still runs.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

/// A thread counts as gone from the moment it starts to free its memory, well before it lets go of its mounts.
pub fn is_alive(thread: u32) -> bool {
    look_at(thread).is_ok()
}

/// The kernel shows this link only for the processes of the server's own user namespace and those below it, and not for
/// one that has more capabilities or cannot be traced. A server with no namespace of its own sees strangers too.
fn look_at(thread: u32) -> io::Result<()> {
    fs::read_link(format!("/proc/{thread}/exe")).map(drop)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Census {
    NotTaken,
    /// While this thread runs, there is no need to look at the others.
    Running(u32),
    Ended,
    /// No process of the job could be seen, so its end cannot be either.
    Hidden,
}

impl Census {
    pub fn is_over(self) -> bool {
        matches!(self, Census::Ended | Census::Hidden)
    }

    pub fn next(self) -> Census {
        let is_gone = |thread| look_at(thread).is_err_and(|error| error.kind() == ErrorKind::NotFound);
        match self {
            Census::NotTaken => count(Census::Hidden),
            Census::Running(thread) if is_gone(thread) => count(Census::Ended),
            _ => self,
        }
    }
}

fn count(if_none: Census) -> Census {
    let Ok(processes) = numbers_in("/proc".as_ref()) else { return Census::Hidden };
    let mut others = processes.filter(|&process| process != std::process::id());
    others.find_map(running_thread_of).map_or(if_none, Census::Running)
}

fn running_thread_of(process: u32) -> Option<u32> {
    match look_at(process) {
        Ok(()) => Some(process),
        // A process can outlive its first thread.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            numbers_in(format!("/proc/{process}/task").as_ref()).ok()?.find(|&thread| is_alive(thread))
        }
        Err(_) => None,
    }
}

/// The processes or threads that a folder of `/proc` lists.
pub fn numbers_in(folder: &Path) -> io::Result<impl Iterator<Item = u32> + use<>> {
    Ok(fs::read_dir(folder)?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_process_is_followed_until_it_exits_though_nobody_has_waited_for_it() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let running = Census::Running(child.id());
        assert_eq!((running_thread_of(child.id()), running.next()), (Some(child.id()), running));
        child.kill().unwrap();
        let stat = || fs::read_to_string(format!("/proc/{}/stat", child.id())).unwrap();
        while !stat().contains(") Z ") {
            std::thread::yield_now();
        }
        assert_eq!(running_thread_of(child.id()), None);
        assert_ne!(running.next(), running);
        child.wait().unwrap();
    }
}
