//! Who may use an ext3 image at once.

use super::*;

#[test]
fn a_writer_shuts_out_everybody_else() {
    require_writing!();
    let scratch = with_overlay();
    let writer = hold(&scratch, &["-o", "o.img"], "true");
    for options in ["-o o.img", "-o o.img:ro", "-B o.img:/data:image-src=/,ro"] {
        let outcome = script(&scratch, &format!("plain {options} true")).run();
        outcome.exits(255).stderr_has("o.img is in use by a job that writes").stderr_lacks("waiting");
    }
    scratch.write("stop", "");
    writer.wait().succeeds();
}

#[test]
fn readers_share_an_image_and_shut_out_a_writer() {
    require_writing!();
    let scratch = with_overlay();
    let reader = hold(&scratch, &["-o", "o.img:ro"], "true");
    script(&scratch, "plain -o o.img:ro 'echo shared'").run().prints("shared\n");
    script(&scratch, "plain -o o.img true").run().exits(255).stderr_has("in use by a job that reads");
    scratch.write("stop", "");
    reader.wait().succeeds();
    script(&scratch, "for i in 1 2 3; do plain -o o.img:ro true; plain -o o.img true; done").run().succeeds();
}

#[test]
fn a_job_waits_for_one_that_has_ended_but_is_still_flushing() {
    require_writing!();
    use nix::sys::signal::{Signal, kill};
    let scratch = with_overlay();
    let first = hold(&scratch, &["-o", "o.img"], "echo kept > /file");
    let (_, fuse2fs) = helpers(&scratch).into_iter().find(|(name, _)| name == "fuse2fs").unwrap();
    kill(fuse2fs, Signal::SIGSTOP).unwrap();
    first.signal(Signal::SIGKILL);
    first.wait();
    let mut second = script(&scratch, "plain -o o.img 'cat /file' 2>&1").spawn();
    second.wait_for("waiting for the last job");
    kill(fuse2fs, Signal::SIGCONT).unwrap();
    second.wait().succeeds().stdout_has("kept\n");
}
