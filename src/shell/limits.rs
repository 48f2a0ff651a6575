//! What a script may consume. Every limit is far above what real scripts need.

use std::time::{Duration, Instant};

use super::{Outcome, Shell};

/// Commands and words inside one another, in a script's text.
pub const SYNTAX_NESTING: usize = 100;
/// The words and expansions in one command, with all that it holds.
pub const SYNTAX_ITEMS: usize = 200_000;
/// What one of those is taken to cost once parsed.
pub const SYNTAX_ITEM_BYTES: usize = 256;
/// A pattern, a regular expression, or the text that one searches.
pub const PATTERN_BYTES: usize = 1 << 20;
/// Commands, calls and expansions inside one another, as a script runs.
const RUN_NESTING: usize = 400;
/// One script, one value, or all the words of one command.
pub const TEXT_BYTES: usize = 16 << 20;
/// The words of one command.
pub const WORDS: usize = 200_000;
/// All variables, functions and aliases.
const STORED_BYTES: usize = 64 << 20;
/// What a stored item is taken to cost besides its text.
pub const ITEM_BYTES: usize = 64;

pub struct Budget {
    pub deadline: Instant,
    time_limit: Duration,
    depth: usize,
    /// Bytes stored since the total was last added up.
    unaudited: usize,
}

impl Budget {
    pub fn new(time_limit: Duration) -> Budget {
        Budget { deadline: Instant::now() + time_limit, time_limit, depth: 0, unaudited: 0 }
    }
}

impl Shell {
    pub(super) fn check_time(&self) -> Outcome<()> {
        if Instant::now() < self.budget.deadline {
            return Ok(());
        }
        Err(self.give_up(format_args!("still running after {:?}", self.budget.time_limit)))
    }

    pub(super) fn check_size(&self, bytes: usize, words: usize) -> Outcome<()> {
        if bytes > TEXT_BYTES {
            Err(self.give_up(format_args!("a value is longer than {} MiB", TEXT_BYTES >> 20)))
        } else if words > WORDS {
            Err(self.give_up(format_args!("an expansion has more than {WORDS} words")))
        } else {
            Ok(())
        }
    }

    /// Runs a step that may recurse.
    pub(super) fn deeper<T>(&mut self, step: impl FnOnce(&mut Shell) -> Outcome<T>) -> Outcome<T> {
        self.check_time()?;
        if self.budget.depth >= RUN_NESTING {
            return Err(self.give_up(format_args!("calls are nested more than {RUN_NESTING} levels deep")));
        }
        self.budget.depth += 1;
        let outcome = step(self);
        self.budget.depth -= 1;
        outcome
    }

    /// Notes that `bytes` are being stored, and now and then adds up all that is held.
    pub(super) fn charge(&mut self, bytes: usize) -> Outcome<()> {
        self.budget.unaudited += bytes + ITEM_BYTES;
        if self.budget.unaudited < STORED_BYTES / 4 {
            return Ok(());
        }
        self.budget.unaudited = 0;
        let functions = self.functions.iter().map(|(name, defined)| name.len() + defined.function.size);
        let aliases = self.aliases.iter().map(|(name, text)| name.len() + text.len());
        let others = functions.chain(aliases).chain(self.directory_stack.iter().map(Vec::len));
        if self.variables.size() + others.map(|size| size + ITEM_BYTES).sum::<usize>() > STORED_BYTES {
            return Err(self.give_up(format_args!("variables and functions take more than {} MiB", STORED_BYTES >> 20)));
        }
        Ok(())
    }

    /// Runs a step that keeps `bytes` of text alive, such as a call's arguments, so that recursion cannot pile them up.
    pub(super) fn holding(&mut self, bytes: usize, step: impl FnOnce(&mut Shell) -> Outcome) -> Outcome {
        self.variables.held += bytes;
        let outcome = self.charge(bytes).and_then(|()| step(self));
        self.variables.held -= bytes;
        outcome
    }
}
