//! Why a user namespace cannot be had, and what cures it.

use std::path::Path;

use anyhow::anyhow;
use nix::errno::Errno;

use super::kernel_value;
use crate::report::message;

/// The switches and surroundings that can forbid user namespaces.
#[derive(Clone, Debug, Default)]
pub struct Restrictions {
    /// `user.max_user_namespaces`, which a kernel without user namespaces lacks.
    pub limit: Option<u64>,
    pub is_off_for_users: bool,
    pub is_restricted_by_apparmor: bool,
    pub has_seccomp_filter: bool,
}

impl Restrictions {
    pub fn read() -> Restrictions {
        let sysctl = |name: &str| kernel_value(Path::new("/proc/sys").join(name))?.parse::<u64>().ok();
        let status = kernel_value("/proc/self/status").unwrap_or_default();
        // A new user namespace has a limit of its own, so a process that got that far reads a large number here.
        Restrictions {
            limit: sysctl("user/max_user_namespaces"),
            is_off_for_users: sysctl("kernel/unprivileged_userns_clone") == Some(0),
            is_restricted_by_apparmor: sysctl("kernel/apparmor_restrict_unprivileged_userns") == Some(1),
            has_seccomp_filter: status.lines().any(|line| line.split_whitespace().eq(["Seccomp:", "2"])),
        }
    }

    /// The cause of `errno` and its remedy, where they are known. `program` is the path of this binary.
    pub fn diagnose(&self, errno: Errno, program: &Path) -> Option<(&'static str, String)> {
        let set = |sysctl: &str| {
            format!("ask an administrator to run `sysctl -w {sysctl}`, and to keep that setting in /etc/sysctl.d")
        };
        let is_denied = matches!(errno, Errno::EPERM | Errno::EACCES);
        Some(match errno {
            Errno::ENOSPC if self.limit == Some(0) => {
                ("user namespaces are disabled (user.max_user_namespaces is 0)", set("user.max_user_namespaces=15000"))
            }
            Errno::ENOSPC | Errno::EUSERS => (
                "the limit on user or mount namespaces is reached",
                "ask an administrator to raise the sysctls user.max_user_namespaces and user.max_mnt_namespaces".into(),
            ),
            Errno::EINVAL | Errno::ENOSYS if self.limit.is_none() => (
                "the kernel has no user namespaces",
                "ask an administrator for a kernel built with CONFIG_USER_NS=y".into(),
            ),
            _ if is_denied && self.is_off_for_users => (
                "user namespaces are disabled (kernel.unprivileged_userns_clone is 0)",
                set("kernel.unprivileged_userns_clone=1"),
            ),
            _ if is_denied && self.is_restricted_by_apparmor => (
                "AppArmor restricts user namespaces (kernel.apparmor_restrict_unprivileged_userns is 1)",
                format!(
                    "ask an administrator to install gpurun's AppArmor profile as /etc/apparmor.d/gpurun, check that \
                     it names {}, and run `apparmor_parser -r /etc/apparmor.d/gpurun`",
                    program.display()
                ),
            ),
            _ if is_denied && self.has_seccomp_filter => (
                "a seccomp filter forbids it, as in a Docker container or a hardened service",
                "start the container with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined \
                 --device /dev/fuse`, or remove RestrictNamespaces= from the service"
                    .into(),
            ),
            _ if is_denied => (
                "the kernel denied it",
                "user namespaces do not work in a chroot or for an unmapped user; elsewhere, ask an administrator \
                 whether SELinux or another security module denies them"
                    .into(),
            ),
            _ => return None,
        })
    }
}

/// The error for a failed `unshare`, id map or first mount.
pub fn explain(errno: Errno) -> anyhow::Error {
    let program = std::env::current_exe().unwrap_or_else(|_| "this binary".into());
    let failure = format!("cannot create a user namespace on {}", super::name());
    match Restrictions::read().diagnose(errno, &program) {
        Some((cause, remedy)) => message!("{failure}: {cause}").hint(remedy).into(),
        None => anyhow!("{failure}: {}", errno.desc()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_restriction_gets_its_own_remedy() {
        let open = || Restrictions { limit: Some(1000), ..Restrictions::default() };
        let cases = [
            (Restrictions { limit: Some(0), ..open() }, Errno::ENOSPC, "sysctl -w user.max_user_namespaces=15000"),
            (open(), Errno::ENOSPC, "raise the sysctls"),
            (Restrictions::default(), Errno::EINVAL, "CONFIG_USER_NS"),
            (Restrictions { is_off_for_users: true, ..open() }, Errno::EPERM, "unprivileged_userns_clone=1"),
            (Restrictions { is_restricted_by_apparmor: true, ..open() }, Errno::EPERM, "names /opt/gpurun"),
            (Restrictions { is_restricted_by_apparmor: true, ..open() }, Errno::EACCES, "apparmor_parser -r"),
            (Restrictions { has_seccomp_filter: true, ..open() }, Errno::EPERM, "seccomp=unconfined"),
            (open(), Errno::EPERM, "chroot"),
        ];
        for (restrictions, errno, expected) in cases {
            let (_, remedy) = restrictions.diagnose(errno, Path::new("/opt/gpurun")).unwrap();
            assert!(remedy.contains(expected), "{errno} with {restrictions:?}: {remedy}");
        }
        assert_eq!(open().diagnose(Errno::ENOMEM, Path::new("/opt/gpurun")), None);
    }
}
