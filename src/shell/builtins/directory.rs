//! The current directory.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, PathBuf};

use crate::shell::{Bytes, Outcome, Shell, as_path, path_bytes};

fn physical() -> Bytes {
    std::env::current_dir().map(path_bytes).unwrap_or_default()
}

/// `$PWD`, as long as it is true.
fn logical(shell: &Shell) -> Bytes {
    let identity = |path: &[u8]| as_path(path).metadata().map(|file| (file.dev(), file.ino())).ok();
    shell.text("PWD").filter(|path| path.starts_with(b"/") && identity(path) == identity(b".")).unwrap_or_else(physical)
}

fn enter(shell: &mut Shell, target: &[u8], is_physical: bool) -> Outcome {
    let before = logical(shell);
    let mut path = PathBuf::new();
    for component in as_path(&before).join(as_path(target)).components() {
        match component {
            Component::ParentDir => drop(path.pop()),
            other => path.push(other),
        }
    }
    let after = if target.is_empty() || (!is_physical && std::env::set_current_dir(&path).is_ok()) {
        path_bytes(path)
    } else if let Err(error) = std::env::set_current_dir(as_path(target)) {
        return shell.fail_on(target, &error);
    } else {
        physical()
    };
    shell.assign("OLDPWD", before)?;
    shell.assign("PWD", after).map(|()| 0)
}

pub fn change(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let parsed = shell.parse_options(command, "LPe")?;
    let goes_back = parsed.operands == [b"-"];
    let target = match parsed.operands {
        [] => shell.text("HOME"),
        _ if goes_back => shell.text("OLDPWD"),
        [target] => Some(target.clone()),
        _ => return shell.fail("cd: too many arguments"),
    };
    let Some(target) = target else { return shell.fail("cd: no directory to go to") };
    match enter(shell, &target, parsed.has(b'P'))? {
        0 if goes_back => shell.print_line(&[&target]),
        status => Ok(status),
    }
}

pub fn print(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let is_physical = shell.parse_options(command, "LP")?.has(b'P');
    shell.print_line(&[&if is_physical { physical() } else { logical(shell) }])
}

pub fn push(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let target = shell.parse_options(command, "")?.operands.first().cloned();
    let Some(target) = target.or_else(|| shell.directory_stack.pop()) else {
        return shell.fail("pushd: no other directory");
    };
    let before = logical(shell);
    if enter(shell, &target, false)? != 0 {
        return Ok(1);
    }
    shell.directory_stack.push(before);
    print_stack(shell)
}

pub fn pop(shell: &mut Shell, _: &[Bytes]) -> Outcome {
    let Some(target) = shell.directory_stack.pop() else { return shell.fail("popd: the directory stack is empty") };
    if enter(shell, &target, false)? == 0 { print_stack(shell) } else { Ok(1) }
}

fn print_stack(shell: &Shell) -> Outcome {
    let stack: Vec<Bytes> = [logical(shell)].into_iter().chain(shell.directory_stack.iter().rev().cloned()).collect();
    shell.print_line(&[&stack.join(&b' ')])
}
