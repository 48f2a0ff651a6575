//! Decides how long the listener stays awake for the next request, since waking it costs more than most answers do.
//!
//! A wait that comes to nothing may have kept the job itself off the CPU, so each one doubles the pause before the next.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

const WAIT: Duration = Duration::from_micros(60);
const LONGEST_PAUSE: u32 = 64;

/// An interpreter asks about once a millisecond while it loads its modules, whatever the kernel has cached.
const PATIENT_WAIT: Duration = Duration::from_millis(2);
/// What a server may spend on such waits in its life. It lasts for a start-up, and leaves a running job alone.
const PATIENCE: Duration = Duration::from_secs(3);
/// A listener that was off its CPU for this long shares it with other work, and loses this much of its patience.
const PREEMPTION: Duration = Duration::from_micros(500);
const PREEMPTION_COST: Duration = Duration::from_millis(100);

/// The time that is left for long waits.
pub struct Patience {
    spent_nanoseconds: AtomicU64,
}

impl Patience {
    pub const fn new() -> Patience {
        Patience { spent_nanoseconds: AtomicU64::new(0) }
    }

    pub fn is_left(&self) -> bool {
        Duration::from_nanos(self.spent_nanoseconds.load(Relaxed)) < PATIENCE
    }

    fn spend(&self, between_looks: Duration) {
        let cost = if between_looks < PREEMPTION { between_looks } else { PREEMPTION_COST };
        self.spent_nanoseconds.fetch_add(cost.as_nanos() as u64, Relaxed);
    }
}

#[derive(Default)]
pub struct Spin {
    /// How many requests to sleep for, now and after the next failure.
    pause: u32,
    next_pause: u32,
}

impl Spin {
    pub fn wait(&mut self, has_request: impl FnMut() -> bool) {
        self.wait_for(WAIT, has_request, drop);
    }

    pub fn wait_patiently(&mut self, patience: &Patience, has_request: impl FnMut() -> bool) {
        self.wait_for(PATIENT_WAIT, has_request, |time| {
            patience.spend(time);
            // The job may have been woken on this CPU.
            std::thread::yield_now();
        });
    }

    fn wait_for(&mut self, longest: Duration, mut has_request: impl FnMut() -> bool, spend: impl Fn(Duration)) {
        if self.pause > 0 {
            self.pause -= 1;
            return;
        }
        let began = Instant::now();
        let mut looked = began;
        while !has_request() {
            let previous = std::mem::replace(&mut looked, Instant::now());
            spend(looked - previous);
            if looked - began > longest {
                *self = Spin { pause: self.next_pause, next_pause: (2 * self.next_pause).clamp(1, LONGEST_PAUSE) };
                return;
            }
        }
        self.next_pause = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_that_come_to_nothing_become_rare_until_one_succeeds() {
        let mut spin = Spin::default();
        let mut count_waits = |requests: usize, succeeds: bool| {
            let mut has_waited = vec![false; requests];
            for flag in &mut has_waited {
                spin.wait(|| {
                    *flag = true;
                    succeeds
                });
            }
            has_waited.into_iter().filter(|&flag| flag).count()
        };
        assert!(count_waits(1000, false) < 25);
        assert!(count_waits(1000, true) > 930);
    }

    #[test]
    fn a_listener_that_keeps_losing_its_cpu_runs_out_of_patience() {
        let patience = Patience::new();
        let lose_the_cpu = || {
            std::thread::sleep(PATIENT_WAIT);
            false
        };
        let waits = (0..100).take_while(|_| patience.is_left());
        assert_eq!(waits.map(|_| Spin::default().wait_patiently(&patience, lose_the_cpu)).count(), 30);
    }
}
