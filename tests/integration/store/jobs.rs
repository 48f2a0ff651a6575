//! Which version of a tag a launch gets: the latest, or within a job the first.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use super::layout::{Layout, busybox, native};
use super::registry::Registry;
use super::server::{Reply, Server};
use crate::support::*;

/// Moves `app:1` to an image that prints `word`.
pub fn push(s: &Scratch, registry: &Registry, word: &str) -> String {
    let layout = Layout::new(s, word);
    registry.push(&layout.tag(layout.image(native(), &[busybox(s)], json!({"Cmd": ["echo", word]}))).source(), "app:1")
}

fn launch(s: &Scratch, variables: &str, reference: &str) -> Outcome {
    s.bash(format!(r#"{variables} gpurun --no-https "$1""#)).arg(reference).run()
}

#[test]
fn a_launch_follows_a_moved_tag_at_once_but_a_job_keeps_its_first_answer() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let proxy = Server::before(registry.address(), |_, reply| reply);
    s.write("ad", "GlobalJobId = \"a.example#19.0#1286911040\"\n");
    let jobs = [
        "SLURM_JOB_ID=7",
        "LSB_JOBID=7",
        "PBS_JOBID=7.a",
        "JOB_ID=7 SGE_CELL=a",
        "FLUX_JOB_ID=ƒ7",
        "_CONDOR_JOB_AD=ad",
    ];
    push(&s, &registry, "one");
    for job in jobs.iter().chain(&[""]) {
        launch(&s, job, &proxy.app()).prints("one\n");
    }
    push(&s, &registry, "two");
    for other in ["", "SLURM_JOB_ID=8", "SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1 SLURM_CLUSTER_NAME=b"] {
        launch(&s, other, &proxy.app()).prints("two\n");
    }
    let asked = proxy.requests().len();
    for job in jobs {
        launch(&s, &format!("SLURM_CLUSTER_NAME=a {job}"), &proxy.app()).prints("one\n").stderr_is("");
    }
    // As Nextflow starts it.
    let emptied = r#"env - PATH="$PATH" HOME="$HOME" XDG_CACHE_HOME="$XDG_CACHE_HOME" gpurun "$1"; true"#;
    s.bash(emptied).arg(proxy.app()).env("LSB_JOBID", "7").run().prints("one\n");
    assert_eq!(proxy.requests().len(), asked);

    let pull = s.gpurun(["pull", "--no-https", &proxy.app()]).env("LSB_JOBID", "7").run();
    pull.succeeds().stderr_has("keep the version that it got first");
    s.gpurun(["app_1.sif"]).run().prints("two\n");
    launch(&s, "LSB_JOBID=7", &proxy.app()).prints("one\n");
}

#[test]
fn a_jobs_ranks_ask_once_between_them() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    push(&s, &registry, "one");
    let proxy = Server::before(registry.address(), |_, reply| reply);
    for job in ["1", "2"] {
        let ranks = s.bash(r#"seq 32 | xargs -P 32 -I RANK gpurun --no-https "$1""#).arg(proxy.app());
        ranks.env("SLURM_JOB_ID", job).run().prints("one\n".repeat(32));
    }
    let methods = Vec::from_iter(proxy.requests().into_iter().map(|request| request.method));
    assert_eq!(methods, ["GET", "GET", "GET", "HEAD"]);
}

#[test]
fn a_job_gets_its_version_back_after_a_clean_and_on_a_node_with_a_cache_of_its_own() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let reference = push(&s, &registry, "one");
    let age = || s.bash(r#"find "$1" -name '*.sif' -exec touch -d '40 days ago' {} +"#).arg(s.cache()).run();
    launch(&s, "SLURM_JOB_ID=7", &reference).prints("one\n");
    push(&s, &registry, "two");
    launch(&s, "", &reference).prints("two\n");
    age().succeeds();
    s.gpurun(["cache", "clean", "-f", "--days", "30"]).run().succeeds();
    launch(&s, "SLURM_JOB_ID=7", &reference).prints("one\n").stderr_is("");

    s.gpurun(["cache", "clean", "-f"]).run().succeeds();
    for cache in ["", "GPURUN_CACHEDIR=other-node", "GPURUN_CACHEDIR=/dev/null/none"] {
        launch(&s, &format!("SLURM_JOB_ID=7 {cache}"), &reference).prints("one\n");
        launch(&s, cache, &reference).prints("two\n");
    }
}

#[test]
fn a_job_stops_rather_than_change_its_image() {
    require!(Fixtures);
    let s = Scratch::new();
    let images = ["plain.sif", "rootfs.sqfs"].map(|name| std::fs::read(fixture(name)).unwrap());
    let site = Server::start(move |request| Reply::new(200, images[request.repeat.min(1)].clone()));
    let script = r#"gpurun exec "$1" true; gpurun cache clean -f; gpurun exec "$1" echo ran"#;
    let job = s.bash(script).arg(format!("http://{}/a.sif", site.address)).env("SLURM_JOB_ID", "7");
    job.run().exits(255).stdout_is("").stderr_has("the version that this job got first");
}

#[test]
fn the_old_image_does_not_stand_in_for_a_new_one_that_cannot_be_fetched() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let has_blobs = Arc::new(AtomicBool::new(true));
    let switch = has_blobs.clone();
    let proxy = Server::before(registry.address(), move |request, reply| {
        if request.is_for_blob() && !switch.load(Ordering::SeqCst) { Reply::new(404, "") } else { reply }
    });
    push(&s, &registry, "one");
    launch(&s, "", &proxy.app()).prints("one\n");
    push(&s, &registry, "two");
    has_blobs.store(false, Ordering::SeqCst);
    let outcome = launch(&s, "", &proxy.app());
    let (_, old) = outcome.exits(255).stdout_is("").stderr.split_once("the version from before is ").unwrap();
    s.gpurun([old.trim()]).run().prints("one\n");
}

#[test]
fn a_launch_that_waited_for_a_download_asks_again() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = std::sync::Mutex::new(released);
    let proxy = Server::before(registry.address(), move |request, reply| {
        if request.is_for_blob() {
            let _ = released.lock().unwrap().recv();
        }
        reply
    });
    push(&s, &registry, "one");
    let first = s.gpurun(["--no-https", &proxy.app()]).spawn();
    wait_until("the download to start", || proxy.requests().len() > 1);
    push(&s, &registry, "two");
    let mut second = s.gpurun(["--no-https", &proxy.app()]).spawn();
    second.wait_for("waiting for another process");
    drop(release);
    first.wait().prints("one\n");
    second.wait().prints("two\n");
}
