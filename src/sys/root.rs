//! Looking like root with a single mapped id.

use std::io;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use nix::errno::Errno;

/// The kernel's `AUDIT_ARCH` value for this program: its ELF machine, 64 bits, little-endian.
const ARCHITECTURE: u32 = 0xc000_0000
    | if cfg!(target_arch = "x86_64") {
        libc::EM_X86_64
    } else if cfg!(target_arch = "aarch64") {
        libc::EM_AARCH64
    } else {
        libc::EM_PPC64
    } as u32;

const IDENTITY_CALLS: &[libc::c_long] = &[
    #[cfg(not(target_arch = "aarch64"))]
    libc::SYS_chown,
    #[cfg(not(target_arch = "aarch64"))]
    libc::SYS_lchown,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_setuid,
    libc::SYS_setreuid,
    libc::SYS_setresuid,
    libc::SYS_setfsuid,
    libc::SYS_setgid,
    libc::SYS_setregid,
    libc::SYS_setresgid,
    libc::SYS_setfsgid,
    libc::SYS_setgroups,
];

/// Each with the position of its `mode` argument.
const NODE_CALLS: &[(libc::c_long, u32)] = &[
    #[cfg(not(target_arch = "aarch64"))]
    (libc::SYS_mknod, 1),
    (libc::SYS_mknodat, 2),
];

/// From now on, here and in all children, calls that change an owner or a user or create a device do nothing and
/// report success. Package managers make them, and stop if they fail; an image needs none of their effects.
pub fn pretend() -> io::Result<()> {
    let step = |code: u32, k: u32, jt: u8, jf: u8| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let skip = |value: u32, if_equal: u8, otherwise: u8| step(BPF_JMP | BPF_JEQ | BPF_K, value, if_equal, otherwise);
    let allow = step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0, 0);
    // An error number of zero is success.
    let succeed = step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO, 0, 0);

    let mut filter = vec![load(std::mem::offset_of!(libc::seccomp_data, arch)), skip(ARCHITECTURE, 1, 0), allow];
    filter.push(load(std::mem::offset_of!(libc::seccomp_data, nr)));
    for &call in IDENTITY_CALLS {
        filter.extend([skip(call as u32, 0, 1), succeed]);
    }
    for &(call, position) in NODE_CALLS {
        let mode = load(std::mem::offset_of!(libc::seccomp_data, args) + 8 * position as usize);
        let kind = step(BPF_ALU | BPF_AND | BPF_K, libc::S_IFMT, 0, 0);
        let (is_character, is_block) = (skip(libc::S_IFCHR, 1, 0), skip(libc::S_IFBLK, 0, 1));
        filter.extend([skip(call as u32, 0, 6), mode, kind, is_character, is_block, succeed, allow]);
    }
    filter.push(allow);

    nix::sys::prctl::set_no_new_privs()?;
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // Before Linux 5.16 a filter would otherwise turn speculative stores off, and slow the job down.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: `program` points at `filter`, and the kernel copies both before the call returns.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    })?;
    Ok(())
}
