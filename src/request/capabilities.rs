//! Which capabilities the command keeps. They reach no further than the container's user namespace.

use anyhow::{Result, bail};
use caps::Capability;

use super::options::Options;
use crate::report::{self, message};

/// One bit for each capability, as the kernel numbers them.
pub type Mask = u64;

pub const ALL: Mask = Mask::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    added: Mask,
    pub dropped: Mask,
}

impl Capabilities {
    /// The stronger origin decides about each capability, and within one origin dropping wins.
    pub(super) fn resolve(options: &Options) -> Result<Capabilities> {
        let mut choice = Capabilities::default();
        for origin in options.origins() {
            if options.is_on("no-privs") && options.origin("no-privs") == Some(origin) {
                choice = Capabilities { added: 0, dropped: ALL };
            }
            for name in options.words_from("add-caps", origin) {
                match parse(&name) {
                    Some(mask) => choice = Capabilities { added: choice.added | mask, dropped: choice.dropped & !mask },
                    None => report::warning(format_args!("--add-caps {name} is ignored: there is no such capability")),
                }
            }
            for name in options.words_from("drop-caps", origin) {
                let Some(mask) = parse(&name) else {
                    bail!(
                        message!("--drop-caps {name}: there is no such capability")
                            .hint("give all, or names such as CAP_NET_RAW; `man capabilities` lists them")
                    );
                };
                choice.dropped |= mask;
            }
        }
        Ok(choice)
    }

    pub fn kept(self, is_fakeroot: bool) -> Mask {
        (if is_fakeroot { ALL } else { self.added }) & !self.dropped
    }
}

fn parse(name: &str) -> Option<Mask> {
    match caps::to_canonical(name).as_str() {
        "CAP_ALL" => Some(ALL),
        name => name.parse::<Capability>().ok().map(|capability| capability.bitmask()),
    }
}

/// For `--dry-run`.
pub fn describe(kept: Mask) -> String {
    let names = |mask: Mask| {
        let mut chosen: Vec<Capability> = caps::all().into_iter().filter(|it| mask & it.bitmask() != 0).collect();
        chosen.sort_by_key(Capability::index);
        chosen.iter().map(Capability::to_string).collect::<Vec<_>>().join(", ")
    };
    match kept {
        0 => "none".into(),
        ALL => "all".into(),
        _ if kept.leading_ones() > 0 => format!("all but {}", names(!kept)),
        _ => names(kept),
    }
}
