//! Decides how long the listener stays awake for the next request, since waking it costs more than most answers do.
//!
//! A wait that comes to nothing may have kept the job itself off the CPU, so each one doubles the pause before the next.

use std::time::{Duration, Instant};

const WAIT: Duration = Duration::from_micros(60);
const LONGEST_PAUSE: u32 = 64;

#[derive(Default)]
pub struct Spin {
    /// How many requests to sleep for, now and after the next failure.
    pause: u32,
    next_pause: u32,
}

impl Spin {
    pub fn wait(&mut self, mut has_request: impl FnMut() -> bool) {
        if self.pause > 0 {
            self.pause -= 1;
            return;
        }
        let began = Instant::now();
        while !has_request() {
            if began.elapsed() > WAIT {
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
}
