//! The cache: where it is, when it asks, and what `cache` removes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use super::layout::{Layout, busybox, digest, native};
use super::registry::{FIXTURE_OUTPUT, Registry};
use super::server::{Ending, Reply, Server};
use crate::support::*;

fn recheck_after(s: &Scratch, seconds: u32) {
    s.write(s.site_config().join("config.toml"), format!("[registry]\nrecheck-seconds = {seconds}\n"));
}

#[test]
fn sixty_four_ranks_ask_for_each_part_once() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    registry.push_fixture();
    recheck_after(&s, 3600);
    let proxy = Server::before(registry.address(), |_, reply| reply);
    let ranks = r#"seq 64 | xargs -P 64 -I RANK gpurun exec --no-https "$1" cat /etc/marker"#;
    s.bash(ranks).arg(proxy.app()).run().prints("fixture\n".repeat(64));
    assert_eq!(proxy.requests().len(), 5);
    // When the answer has grown old, one of them asks for all.
    s.bash(r#"find "$1" -name record.json -exec touch -d yesterday {} +"#).arg(s.cache()).run().succeeds();
    s.bash(ranks.replace("64", "16")).arg(proxy.app()).run().prints("fixture\n".repeat(16)).stderr_is("");
    assert_eq!(Vec::from_iter(proxy.requests().into_iter().skip(5).map(|request| request.method)), ["HEAD"]);
}

#[test]
fn ranks_that_waited_share_a_failure_and_a_later_launch_tries_again() {
    let s = Scratch::new();
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = std::sync::Mutex::new(released);
    let registry = Server::start(move |_| {
        let _ = released.lock().unwrap().recv();
        Reply::new(503, "").with("retry-after", 86400)
    });
    let launch = || s.gpurun(["--no-https", &registry.app()]);
    let first = launch().spawn();
    wait_until("the first rank to ask", || !registry.requests().is_empty());
    let mut others = [launch().spawn(), launch().spawn()];
    others.iter_mut().for_each(|rank| rank.wait_for("waiting for another process"));
    drop(release);
    for rank in others.into_iter().chain([first]) {
        rank.wait().exits(255).stderr_has("503 Service Unavailable");
    }
    assert_eq!(registry.requests().len(), 1);
    launch().run().exits(255);
    assert_eq!(registry.requests().len(), 2);
}

#[test]
fn a_pulled_reference_runs_when_the_registry_is_silent_or_the_node_has_no_network() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    registry.push_fixture();
    recheck_after(&s, 0);
    let is_silent = Arc::new(AtomicBool::new(false));
    let switch = is_silent.clone();
    let proxy = Server::before(registry.address(), move |_, reply| {
        if switch.load(Ordering::SeqCst) { Reply::ending(Ending::Silent) } else { reply }
    });
    s.gpurun(["pull", "--no-https", &proxy.app()]).run().succeeds();
    is_silent.store(true, Ordering::SeqCst);
    // Without its own short limit, gpurun would wait 30 s for an answer.
    s.gpurun(["--no-https", &proxy.app()])
        .time_limit(28)
        .run()
        .prints(FIXTURE_OUTPUT)
        .stderr_has("using the cached copy");
    let offline = r#"unshare -cn gpurun "$1"; unshare -cn gpurun build b.sif "$1"; cmp b.sif app_1.sif"#;
    s.bash(offline).arg(proxy.app()).run().prints(FIXTURE_OUTPUT).stderr_has("warning: using the cached copy");
}

#[test]
fn a_moved_tag_is_followed_by_pull_at_once_and_by_a_launch_when_its_answer_is_old() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let push = |tag| registry.push(&format!("oci:{}:{tag}", fixture("oci").display()), "app:1");
    let reference = push("full");
    let launch = || s.gpurun(["--no-https", &reference]).run();
    recheck_after(&s, 3600);
    launch().prints(FIXTURE_OUTPUT);
    push("cmd");
    launch().prints(FIXTURE_OUTPUT).stderr_is("");
    // The layers are the same, so none is downloaded.
    s.gpurun(["pull", "--no-https", &reference]).run().succeeds().stderr_lacks("layer");
    launch().prints("[default]\n");
    push("entry");
    recheck_after(&s, 0);
    launch().prints("\n");
    let listing = s.gpurun(["cache", "list"]).run();
    listing.check(listing.stdout.matches("app:1 (older version)").count() == 2, "two older versions");
}

#[test]
fn a_digest_is_never_asked_about_again() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let inspect = ["inspect", "--tls-verify=false", "--format", "{{.Digest}}", &registry.push_fixture()];
    let digest = s.command("skopeo").args(inspect).run().stdout;
    recheck_after(&s, 0);
    let proxy = Server::before(registry.address(), |_, reply| reply);
    let script = r#"export GPURUN_NO_HTTPS=1; gpurun "$1"; gpurun "$1"; gpurun pull "$1""#;
    s.bash(script).arg(format!("{}@{}", proxy.app(), digest.trim())).run().prints(FIXTURE_OUTPUT.repeat(2));
    assert_eq!(proxy.requests().len(), 5);
}

#[test]
fn purged_or_damaged_entries_are_fetched_again() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let script = r#"
        export GPURUN_NO_HTTPS=1; gpurun "$1"
        for damage in 'truncate -s 100' rm; do
            for name in '*.sif' record.json; do
                find "$2" \( -name "$name" -o -name 'sha256-*' \) -exec $damage {} +; gpurun "$1"
            done
        done"#;
    s.bash(script).arg(registry.push_fixture()).arg(s.cache()).run().prints(FIXTURE_OUTPUT.repeat(5));
}

#[test]
fn each_variable_moves_the_cache_and_apptainers_entries_are_left_alone() {
    require!(Fixtures);
    let s = Scratch::new();
    s.write("a/cache/oci-tmp/theirs", "Apptainer's");
    let script = r#"
        where() { gpurun "$IMG/oci.tar" true; find g a s -name '*.sif' | cut -d/ -f1,2; gpurun cache clean -f; }
        mkdir g s; export SINGULARITY_CACHEDIR=s; where; export APPTAINER_CACHEDIR=a; where; export GPURUN_CACHEDIR=g; where
        find g a s -type f"#;
    s.bash(script).run().prints("s/gpurun\na/gpurun\ng/gpurun\na/cache/oci-tmp/theirs\n");
}

#[test]
fn without_the_cache_nothing_is_kept() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let script = r#"
        mkdir scratch; export GPURUN_CACHEDIR=cache GPURUN_NO_HTTPS=1 APPTAINER_TMPDIR=scratch
        gpurun --disable-cache "$1"; SINGULARITY_DISABLE_CACHE=true gpurun "$1"; gpurun pull --disable-cache "$1"
        find . -path ./.registry -prune -o -type f -size +20k -print; ls -A scratch"#;
    s.bash(script).arg(registry.push_fixture()).run().prints(format!("{0}{0}./app_1.sif\n", FIXTURE_OUTPUT));
}

#[test]
fn a_read_only_cache_still_serves_and_a_foreign_one_is_not_trusted() {
    require!(Root, Fixtures);
    let s = Scratch::new();
    let run = |image: &str| s.bash(format!(r#"GPURUN_CACHEDIR=cache gpurun "$IMG/{image}""#));
    run("oci.tar").run().prints(FIXTURE_OUTPUT);
    let read_only = r#"mount --bind -o ro "$W/cache" "$W/cache""#;
    run("oci.tar").prelude(read_only).run().prints(FIXTURE_OUTPUT).stderr_is("");
    run("docker.tar").prelude(read_only).run().prints(FIXTURE_OUTPUT).stderr_has("going without a cache");
    let taken = r#"chown root "$W/cache/gpurun"; chmod 777 "$W/cache/gpurun""#;
    run("oci.tar").prelude(taken).run().prints(FIXTURE_OUTPUT).stderr_has("belongs to another user");
}

#[test]
fn clean_takes_types_ages_and_an_answer_and_restores_a_first_launch() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    s.mkdir("node");
    let gpurun = |words: &str| s.gpurun(words.split(' ')).env("GPURUN_NODE_CACHE", s.path("node"));
    gpurun(&format!("pull --no-https {}", registry.push_fixture())).run().succeeds();
    let node = format!("node/gpurun-{}", account().uid);
    s.write(s.cache().join("learnt/profiles/one"), "learnt");
    s.write(format!("{node}/trees/one/locked/file"), "extracted");
    s.bash(format!("chmod 700 {node}; chmod 0 {node}/trees/one/locked")).run().succeeds();
    let counts = || {
        let listing = gpurun("cache list").run().succeeds().stdout.clone();
        let count =
            |name| listing.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
        ["images:", "layers:", "learnt:", "node:"].map(|name| count(name).unwrap_or(-1))
    };
    gpurun("cache list").run().stdout_has(format!("docker://{}/app:1", registry.address()));
    gpurun("cache clean").run().exits(255).stderr_has("--force");
    gpurun("cache clean").stdin("n\n").run().succeeds();
    gpurun("cache clean -n").run().stdout_has("would remove 6 entries");
    gpurun("cache clean -f -D 1").run().succeeds();
    assert_eq!(counts(), [1, 3, 1, 1]);
    s.bash(r#"touch -d '3 days ago' "$(find "$1" -name 'sha256-*' | head -1)""#).arg(s.cache()).run().succeeds();
    gpurun("cache clean -f --days 2").run().succeeds();
    assert_eq!(counts(), [1, 2, 1, 1]);
    gpurun("cache clean --type blob,library").stdin("y\n").run().succeeds();
    assert_eq!(counts(), [1, 0, 1, 1]);
    gpurun("cache clean -f").run().succeeds();
    s.command("find").arg(s.cache()).args(["node", "-type", "f"]).run().prints("");
}

/// Leaves the cache's one entry as gpurun 0.1.0 wrote it, with this image.
fn plant_first_release_entry(s: &Scratch, image: &[u8]) {
    let folder = s.cache().join("v1/images").read_dir().unwrap().next().unwrap().unwrap().path();
    let record: serde_json::Value = serde_json::from_str(&s.read(folder.join("record.json"))).unwrap();
    let version = record["version"].as_str().unwrap();
    s.bash(r#"rm "$1"/*"#).arg(&folder).run().succeeds();
    s.write(folder.join(format!("{}.sif", &digest(version.as_bytes())["sha256:".len()..][..32])), image);
    let record = json!({"source": record["source"], "kind": "oci", "version": version, "size": image.len()});
    s.write(folder.join("record.json"), record.to_string());
}

#[test]
fn the_first_releases_images_are_used_if_right_and_made_again_if_not() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let (registry, layout) = (Registry::start(&s), Layout::new(&s, "layout"));
    let convert = |config| {
        layout.tag(layout.image(native(), &[busybox(&s)], config));
        s.gpurun(["build", "-F", "made.sif", "layout"]).run().succeeds();
        std::fs::read(s.path("made.sif")).unwrap()
    };
    let (mut dropped, empty) = (convert(json!({"xnv": ["WORD=right"]})), convert(json!({})));
    let key = memchr::memmem::rfind(&dropped, br#""xnv""#).unwrap();
    dropped[key + 1] = b'e';
    let right = convert(json!({"Env": ["WORD=right"]}));
    let reference = registry.push(&layout.source(), "app:1");
    let show =
        |prefix: &str| s.bash(format!(r#"{prefix} gpurun --no-https "$1" sh -c 'echo $WORD'"#)).arg(&reference).run();
    show("").prints("right\n");

    plant_first_release_entry(&s, &right);
    show("").prints("right\n").stderr_is("");
    plant_first_release_entry(&s, &empty);
    show("unshare -cn").prints("\n").stderr_has("using the cached copy");
    show("").prints("right\n");
    recheck_after(&s, 3600);
    plant_first_release_entry(&s, &dropped);
    show("unshare -cn").prints("right\n").stderr_has("repairing");
    show("").prints("right\n").stderr_is("");
}
