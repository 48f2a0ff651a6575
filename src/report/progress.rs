//! Shows how long work is going: as bars on a terminal, and as a few plain lines in a log.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::report::{self, Level};

const LOG_INTERVAL: Duration = Duration::from_secs(30);
const BAR: &str = "{prefix:24} [{wide_bar}] {bytes:>10} / {total_bytes:10} {bytes_per_sec:>12}";
const COUNTER: &str = "{prefix:24} {bytes:>10} {bytes_per_sec:>12}";

/// indicatif hides them unless standard error is a terminal that can draw.
static BARS: LazyLock<Option<MultiProgress>> =
    LazyLock::new(|| Some(MultiProgress::new()).filter(|bars| !bars.is_hidden() && report::is_shown(Level::Note)));

/// Work that is measured in bytes.
pub struct Task {
    bar: ProgressBar,
    logged: Mutex<Instant>,
}

impl Task {
    pub fn start(name: &str, total: Option<u64>) -> Task {
        let bar = ProgressBar::with_draw_target(total, indicatif::ProgressDrawTarget::hidden())
            .with_style(style(if total.is_some() { BAR } else { COUNTER }))
            .with_prefix(report::printable(name))
            .with_finish(ProgressFinish::AndClear);
        let bar = match &*BARS {
            Some(bars) => bars.add(bar),
            None => bar,
        };
        Task { bar, logged: Mutex::new(Instant::now()) }
    }

    pub fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        let mut logged = self.logged.lock().unwrap_or_else(PoisonError::into_inner);
        if BARS.is_none() && logged.elapsed() >= LOG_INTERVAL {
            *logged = Instant::now();
            let total = self.bar.length().map(|total| format!(" of {}", HumanBytes(total))).unwrap_or_default();
            report::note(format_args!("{}: {}{total}", self.bar.prefix(), HumanBytes(self.bar.position())));
        }
    }

    pub fn expect(&self, total: u64) {
        self.bar.set_length(total);
        self.bar.set_style(style(BAR));
    }

    pub fn restart(&self) {
        self.bar.set_position(0);
    }

    /// Leaves a line in a log. A terminal has shown the bar instead.
    pub fn report_done(&self) {
        if BARS.is_none() {
            report::note(format_args!("{}: done, {}", self.bar.prefix(), HumanBytes(self.bar.position())));
        }
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ")
}

/// Runs something that writes to the terminal, with the bars out of its way.
pub fn suspend<T>(write: impl FnOnce() -> T) -> T {
    match &*BARS {
        Some(bars) => bars.suspend(write),
        None => write(),
    }
}
