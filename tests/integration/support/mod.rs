//! What the tests share: scratch folders, unprivileged runs of the real binary, fixtures and skips.
//!
//! ```ignore
//! require!(Fixtures);
//! let scratch = Scratch::new();
//! scratch.write("data/input", "hello\n");
//! scratch.bash("gpurun -B data:/mnt $IMG/plain.sif cat /mnt/input").run().prints("hello\n");
//! scratch.gpurun(["missing.sif"]).run().exits(255).stderr_has("missing.sif");
//! ```

mod account;
mod job;
mod needs;
mod outcome;
mod scratch;
mod tools;

pub use account::{Account, account};
pub use job::{Job, Running, wait_until};
pub use needs::{Need, are_met};
pub use outcome::Outcome;
pub use scratch::Scratch;
pub use tools::{apptainer, fixture, repository, tool};

/// Ends a test as skipped unless every [`Need`] is met: `require!(Root, Program("skopeo"))`.
macro_rules! require {
    ($($need:ident $(($argument:expr))?),+ $(,)?) => {
        if !$crate::support::are_met(&[$($crate::support::Need::$need $(($argument))?),+]) {
            return;
        }
    };
}
pub(crate) use require;
