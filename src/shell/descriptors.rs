//! Redirections, and reading and writing within the time limit.
//!
//! A script's descriptors are a table of its own. They become real only in a child that is about to exec, so nothing
//! that a script redirects or closes can reach the job.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::limits::TEXT_BYTES;
use super::syntax::{Access, Action, Descriptor, Redirect};
use super::{Bytes, Outcome, Powers, Shell, as_path, decimal, integer, shown};
use crate::report::Message;
use crate::sys::process;

/// `None` is a descriptor that the script closed.
type Slot = Option<Rc<File>>;

#[derive(Default)]
pub struct Descriptors {
    table: BTreeMap<RawFd, Slot>,
    /// What to put back when the commands that are running end.
    replaced: Vec<(RawFd, Option<Slot>)>,
}

impl Descriptors {
    pub fn mark(&self) -> usize {
        self.replaced.len()
    }

    pub fn undo(&mut self, mark: usize) {
        for (number, slot) in self.replaced.drain(mark..).rev() {
            match slot {
                Some(slot) => self.table.insert(number, slot),
                None => self.table.remove(&number),
            };
        }
    }

    pub fn set(&mut self, number: RawFd, slot: Slot, is_permanent: bool) {
        let before = self.table.insert(number, slot);
        self.replaced.extend((!is_permanent).then_some((number, before)));
    }

    /// A subshell never returns to the commands around it, and must not keep their pipes open.
    pub fn forget_replaced(&mut self) {
        self.replaced.clear();
    }

    /// A number from `lowest` up that neither the script nor the job uses.
    pub fn unused(&self, lowest: RawFd) -> RawFd {
        let is_free = |number: &RawFd| {
            self.table.get(number).is_none_or(Option::is_none)
                && !as_path(format!("/dev/fd/{number}").as_bytes()).exists()
        };
        (lowest..).find(is_free).unwrap_or(lowest)
    }

    /// Makes the table real. Only an exec or an exit may follow.
    pub fn install(&self) -> io::Result<()> {
        let above = self.table.last_key_value().map_or(0, |(last, _)| last + 1);
        let copy = |slot: &Slot| slot.as_ref().map(|file| process::duplicate_above(file.as_fd(), above)).transpose();
        let copies: Vec<_> = self.table.values().map(copy).collect::<io::Result<_>>()?;
        for (number, copy) in self.table.keys().zip(&copies) {
            let outcome = process::redirect(*number, copy.as_ref().map(AsRawFd::as_raw_fd));
            outcome.or_else(|error| if copy.is_none() { Ok(()) } else { Err(error) })?;
        }
        Ok(())
    }
}

/// Waits until a descriptor is ready, and says whether that happened in time.
pub fn await_ready(file: impl AsFd, events: PollFlags, deadline: Instant) -> io::Result<bool> {
    loop {
        let left = deadline.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
        match poll(&mut [PollFd::new(file.as_fd(), events)], left.try_into().unwrap_or(PollTimeout::MAX)) {
            Err(Errno::EINTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

impl Shell {
    pub(super) fn descriptor(&self, number: RawFd) -> io::Result<Rc<File>> {
        let inherited = match (self.descriptors.table.get(&number), number) {
            (Some(slot), _) => return slot.clone().ok_or(Errno::EBADF.into()),
            (None, 0) => process::duplicate_above(io::stdin().as_fd(), 3),
            (None, 1) => process::duplicate_above(io::stdout().as_fd(), 3),
            (None, 2) => process::duplicate_above(io::stderr().as_fd(), 3),
            _ => Err(Errno::EBADF.into()),
        };
        Ok(Rc::new(inherited?.into()))
    }

    fn await_in_time(&self, file: &File, events: PollFlags) -> io::Result<()> {
        if await_ready(file, events, self.budget.deadline)? { Ok(()) } else { Err(Errno::ETIMEDOUT.into()) }
    }

    pub(super) fn write(&self, number: RawFd, bytes: &[u8]) -> io::Result<()> {
        let file = self.descriptor(number)?;
        // A pipe that is ready takes this much without blocking.
        bytes.chunks(libc::PIPE_BUF).try_for_each(|chunk| {
            self.await_in_time(&file, PollFlags::POLLOUT)?;
            (&*file).write_all(chunk)
        })
    }

    pub(super) fn read_some(&self, mut file: &File, buffer: &mut [u8]) -> io::Result<usize> {
        self.await_in_time(file, PollFlags::POLLIN)?;
        file.read(buffer)
    }

    pub(super) fn read_all(&self, file: &File) -> io::Result<Bytes> {
        // Polling a file of the image would cost a request to its server, and it never makes us wait.
        let may_block = !file.metadata()?.is_file();
        let (mut all, mut buffer) = (Bytes::new(), vec![0; 16 << 10]);
        while all.len() <= TEXT_BYTES {
            match if may_block { self.read_some(file, &mut buffer) } else { (&mut &*file).read(&mut buffer) }? {
                0 => return Ok(all),
                count => all.extend_from_slice(&buffer[..count]),
            }
        }
        Err(io::Error::other(format!("it is longer than {} MiB", TEXT_BYTES >> 20)))
    }

    pub(super) fn read_file(&self, path: &[u8]) -> io::Result<Bytes> {
        self.read_all(&*self.open(path, Access::Read)?)
    }

    fn open(&self, path: &[u8], access: Access) -> io::Result<Rc<File>> {
        let number = match path {
            b"/dev/stdin" => Some(0),
            b"/dev/stdout" => Some(1),
            b"/dev/stderr" => Some(2),
            _ => path.strip_prefix(b"/dev/fd/").and_then(integer).and_then(|number| number.try_into().ok()),
        };
        if let Some(Ok(file)) = number.map(|number| self.descriptor(number)) {
            return Ok(file);
        }
        if self.powers == Powers::VariablesOnly && access != Access::Read && path != b"/dev/null" {
            return Err(io::Error::other("no file may be written here"));
        }
        let mut options = File::options();
        options.read(matches!(access, Access::Read | Access::ReadWrite)).write(access != Access::Read);
        options.create(access != Access::Read).append(access == Access::Append).truncate(access == Access::Write);
        // Opening a named pipe would otherwise wait for its other end, past any time limit.
        options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
        let is_pipe = |file: io::Result<std::fs::Metadata>| file.is_ok_and(|file| file.file_type().is_fifo());
        let file = loop {
            match options.open(as_path(path)) {
                Err(error)
                    if error.raw_os_error() == Some(libc::ENXIO)
                        && is_pipe(as_path(path).metadata())
                        && Instant::now() < self.budget.deadline =>
                {
                    std::thread::sleep(Duration::from_millis(5));
                }
                file => break file?,
            }
        };
        if access == Access::Read && is_pipe(file.metadata()) {
            self.await_in_time(&file, PollFlags::POLLIN)?;
        }
        fcntl(&file, FcntlArg::F_SETFL(if access == Access::Append { OFlag::O_APPEND } else { OFlag::empty() }))?;
        Ok(Rc::new(file))
    }

    /// Applies redirections until the current command ends, or for good. A failure is reported, and gives `false`.
    pub(super) fn redirect(&mut self, redirects: &[Redirect], is_permanent: bool) -> Outcome<bool> {
        for Redirect { descriptor, action } in redirects {
            let mut numbers = match descriptor {
                Descriptor::Number(number) => vec![*number],
                Descriptor::BothOutputs => vec![1, 2],
                Descriptor::Variable(_) => Vec::new(),
            };
            let (name, opened) = match action {
                Action::Open(access, word) => {
                    let mut paths = self.expand_words(std::slice::from_ref(word))?;
                    let (Some(path), true) = (paths.pop(), paths.is_empty()) else {
                        return self.fail("a redirection does not name exactly one file").map(|_| false);
                    };
                    let opened = self.open(&path, *access).map(Some);
                    (path, opened)
                }
                Action::Duplicate(word) => {
                    let source = self.expand_text(word)?;
                    let opened = match integer(&source).and_then(|number| number.try_into().ok()) {
                        Some(number) => self.descriptor(number).map(Some),
                        None if source == b"-" => Ok(None),
                        None if numbers == [1] => {
                            numbers.push(2);
                            self.open(&source, Access::Write).map(Some)
                        }
                        None => Err(Errno::EBADF.into()),
                    };
                    (source, opened)
                }
                Action::Document(body) => {
                    (b"<<".into(), in_memory(&self.expand_quoted(body.get().map_or(&[], |body| body))?))
                }
                Action::Text(word) => (b"<<<".into(), in_memory(&[&self.expand_text(word)?[..], b"\n"].concat())),
            };
            let slot = match opened {
                Ok(slot) => slot,
                Err(error) => return self.fail_on(&name, &error).map(|_| false),
            };
            if let Descriptor::Variable(name) = descriptor {
                let known =
                    self.text(name).and_then(|text| u16::try_from(integer(&text)?).ok()).filter(|_| slot.is_none());
                let number = known.map_or_else(|| self.descriptors.unused(10), RawFd::from);
                self.assign(name, decimal(number))?;
                self.descriptors.set(number, slot.clone(), true);
            }
            numbers.into_iter().for_each(|number| self.descriptors.set(number, slot.clone(), is_permanent));
        }
        Ok(true)
    }

    /// Reports a failed system call, unless it failed because time is up.
    pub(super) fn fail_on(&self, name: &[u8], error: &io::Error) -> Outcome {
        self.check_time()?;
        self.fail(format_args!("{}: {}", shown(name), Message::from(error)))
    }
}

fn in_memory(text: &[u8]) -> io::Result<Slot> {
    let mut file = File::from(memfd_create("here-document", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(text)?;
    file.rewind()?;
    Ok(Some(Rc::new(file)))
}
