//! Decides what a job will need next, from what it has just missed.
//!
//! One rule serves a profile and a file alike: the longer the stretch that the job has followed, the further ahead to
//! fetch. So a job that leaves the known path early wastes little, and no profile has to be tied to a command.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::RangeInclusive;

use super::profile::MOST_STEPS;
use super::step::{Action, Place, QuickHash, Step};

/// How much of a profile is replayed ahead of the job, at least and at most.
const REPLAY_WINDOW: RangeInclusive<usize> = 16..=4096;
/// A job may skip this many steps of a profile and still be following it.
const REPLAY_GAP: usize = 32;
/// Guesses that wait behind this many newer ones are out of date.
const MOST_GUESSES: usize = 1024;
const MOST_COVERED: usize = 400_000;

/// How freely to guess.
#[derive(Clone, Copy)]
pub struct Boldness {
    /// The parts to fetch on each side of any miss.
    pub radius: u32,
    /// The length of a stretch is divided by this to give the parts to fetch beyond it.
    pub divisor: u32,
    pub farthest: u32,
}

/// A wrong guess takes CPU time from the job.
pub const CAUTIOUS: Boldness = Boldness { radius: 0, divisor: 2, farthest: 32 };
/// Cores are idle, or the job waits on the network.
pub const BOLD: Boldness = Boldness { radius: 2, divisor: 2, farthest: 48 };

#[derive(Default)]
pub struct Forecast {
    /// The keys of the steps that have been taken or queued on this mount.
    covered: HashSet<u64, QuickHash>,
    /// The profile, and after it the steps that are new to it.
    steps: Vec<Step>,
    positions: HashMap<u64, usize, QuickHash>,
    /// How many of `steps` came from the profile, and how many have been saved.
    known: usize,
    saved: usize,
    replays: VecDeque<Step>,
    guesses: VecDeque<Step>,
}

impl Forecast {
    /// Notes a step that reached the server, whoever took it.
    pub fn record(&mut self, step: Step) {
        self.cover(step.key());
        if self.steps.len() < MOST_STEPS {
            self.positions.entry(step.key()).or_insert_with(|| {
                self.steps.push(step);
                self.steps.len() - 1
            });
        }
    }

    /// Puts the profile before the steps that were recorded while it was read, and catches up with those.
    pub fn adopt(&mut self, profile: Vec<Step>) {
        let early = std::mem::replace(&mut self.steps, profile);
        self.positions = self.steps.iter().map(Step::key).zip(0..).collect();
        (self.known, self.saved) = (self.steps.len(), self.steps.len());
        for step in early {
            self.follow_profile(&step);
            self.record(step);
        }
    }

    pub fn take_unsaved(&mut self) -> Vec<Step> {
        let first = std::mem::replace(&mut self.saved, self.steps.len());
        self.steps[first..].to_vec()
    }

    /// Queues what came after a step last time. Returns whether the profile has the step.
    pub fn follow_profile(&mut self, missed: &Step) -> bool {
        let Some(&position) = self.positions.get(&missed.key()).filter(|&&position| position < self.known) else {
            return false;
        };
        let behind = self.steps[..position].iter().rev().map(|step| self.covered.contains(&step.key()));
        let window = (2 * stretch(behind, REPLAY_GAP, REPLAY_WINDOW.end() / 2)).max(*REPLAY_WINDOW.start());
        for index in position + 1..self.known.min(position + 1 + window) {
            if self.cover(self.steps[index].key()) {
                self.replays.push_back(self.steps[index].clone());
            }
        }
        true
    }

    /// Queues the parts beyond a stretch of a file that the job is moving along, up or down.
    pub fn follow_file(&mut self, file: &Place, missed: RangeInclusive<u32>, part_count: u32, boldness: Boldness) {
        let Boldness { radius, divisor, farthest } = boldness;
        let (below, above) = ((0..*missed.start()).rev(), missed.end().saturating_add(1)..part_count);
        let reach = |from: &mut dyn Iterator<Item = u32>| {
            let covered = from.map(|part| self.covered.contains(&file.key(Action::Read { part })));
            let length = stretch(covered, 1 + radius as usize / 2, (farthest * divisor) as usize) as u32;
            (radius + length / divisor).min(farthest) as usize
        };
        let (up, down) = (reach(&mut below.clone()), reach(&mut above.clone()));
        let mut parts: Vec<u32> = above.take(up).chain(below.take(down)).collect();
        parts.sort_by_key(|part| std::cmp::Reverse(part.abs_diff(*missed.start())));
        // A stream's next parts are queued already, and must not wait behind those that come after them.
        let is_urgent = |part: &u32| part.abs_diff(*missed.start()) <= 2 + radius;
        for &part in parts.iter().filter(|part| is_urgent(part)) {
            self.guess_first(file.step(Action::Read { part }));
        }
        for &part in parts.iter().rev().filter(|part| !is_urgent(part)) {
            self.guess(file.step(Action::Read { part }));
        }
    }

    pub fn guess_first(&mut self, step: Step) {
        if self.cover(step.key()) {
            self.guesses.push_front(step);
        }
    }

    pub fn guess(&mut self, step: Step) {
        if self.cover(step.key()) {
            self.guesses.push_back(step);
        }
        while self.guesses.len() > MOST_GUESSES
            && let Some(stale) = self.guesses.pop_front()
        {
            self.covered.remove(&stale.key());
        }
    }

    pub fn queued(&self) -> usize {
        self.guesses.len() + self.replays.len()
    }

    pub fn next(&mut self) -> Option<Step> {
        self.guesses.pop_front().or_else(|| self.replays.pop_front())
    }

    /// Drops what is queued, so that a later miss can queue it again.
    pub fn abandon(&mut self) {
        while let Some(step) = self.next() {
            self.covered.remove(&step.key());
        }
    }

    /// Returns whether the key is new.
    fn cover(&mut self, key: u64) -> bool {
        if self.covered.len() >= MOST_COVERED {
            self.covered.clear();
        }
        self.covered.insert(key)
    }
}

/// Counts the covered items up to the first gap that is longer than `gap`.
fn stretch(items: impl Iterator<Item = bool>, gap: usize, most: usize) -> usize {
    let (mut length, mut missing) = (0, 0);
    for is_covered in items {
        (length, missing) = if is_covered { (length + 1, 0) } else { (length, missing + 1) };
        if missing > gap || length == most {
            break;
        }
    }
    length
}
