//! Which hooks are asked for and which are turned off, where several origins have a say.

use super::options::{Options, Origin};
use super::settings::gpu::HookSettings;

/// Among those that are turned off, it stands for every hook that is not asked for.
pub const EVERY_HOOK: &str = "all";

impl HookSettings {
    /// `--hook` and `--no-hook` from every origin.
    pub(super) fn of_options(options: &Options) -> HookSettings {
        let mut choice = HookSettings::default();
        for origin in options.origins() {
            if let Origin::Configuration(index) = origin {
                choice.give_way(&options.defaults.files[index].hooks);
            }
            let (enable, disable) = (options.words_from("hook", origin), options.words_from("no-hook", origin));
            choice.add(&HookSettings { enable, disable });
        }
        choice
    }

    pub(super) fn add(&mut self, stronger: &HookSettings) {
        self.give_way(stronger);
        self.enable.extend_from_slice(&stronger.enable);
        self.disable.extend_from_slice(&stronger.disable);
    }

    fn give_way(&mut self, stronger: &HookSettings) {
        self.enable.retain(|name| !stronger.disable.iter().any(|other| other == name || other == EVERY_HOOK));
        self.disable.retain(|name| !stronger.enable.contains(name));
    }
}
