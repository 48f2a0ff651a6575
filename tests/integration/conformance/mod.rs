//! Scripts whose output and status were recorded from Apptainer 1.4.5.

use crate::support::*;

#[test]
fn the_fixtures_run_under_real_apptainer() {
    require!(Fixtures, Apptainer);
    let scratch = Scratch::new();
    scratch.bash("test $(id -u) != 0; $REAL_APPTAINER exec $IMG/plain.sif cat /etc/marker").run().prints("fixture\n");
}
