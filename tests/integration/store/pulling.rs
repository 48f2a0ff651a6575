//! Images from a real registry, and from web addresses.

use serde_json::json;

use super::layout::{Layout, busybox, digest, files, native};
use super::registry::{FIXTURE_OUTPUT, Registry};
use super::server::{Ending, Reply, Server};
use crate::support::*;

#[test]
fn a_reference_works_for_every_verb_by_tag_and_by_digest() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let script = r#"
        export APPTAINER_NO_HTTPS=1; digest=$(skopeo inspect --tls-verify=false --format '{{.Digest}}' "$1")
        gpurun "$1"; gpurun run "${1%:1}@$digest"; gpurun exec "$1" show DOCKER_VAR; echo 'cat /layers/hard' | gpurun shell "$1"
        gpurun check --driver 535 --gpu a100 "$1" | grep -o -m1 no-cuda
        gpurun build built.sif "$1"; gpurun pull --disable-cache "$1"; cmp built.sif app_1.sif; ./app_1.sif"#;
    let expected = format!("{0}{0}DOCKER_VAR=<from-docker>\nnew\nno-cuda\n{0}", FIXTURE_OUTPUT);
    s.bash(script).arg(registry.push_fixture()).run().prints(expected);
}

#[test]
fn pull_and_build_take_the_workflow_engines_command_lines() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let script = r#"
        mkdir out; cd out
        env - PATH="$PATH" GPURUN_CACHEDIR="$W/cache" singularity pull --no-https --name app.img.pulling.17 "$1"
        apptainer pull --name 0a1b.simg "$1"
        singularity pull --force --name "$PWD/0a1b.simg" "$1"
        singularity pull "$PWD/docker___app_1.sif" "$1"
        singularity build --sandbox box "$1"
        singularity pull --dir made/here "$1"; SINGULARITY_PULLFOLDER=made singularity pull named.sif "$1"
        singularity pull --sandbox --name pulled "$1"
        find . -maxdepth 3 \( -name '*.sif' -o -name '*img*' -o -name marker \) | sort"#;
    let written = "./0a1b.simg ./app.img.pulling.17 ./box/etc/marker ./docker___app_1.sif ./made/here/app_1.sif \
                   ./made/named.sif ./pulled/etc/marker ";
    let reference = registry.push_fixture();
    s.bash(script).arg(&reference).run().prints(written.replace(' ', "\n"));
    s.singularity(["pull", "out/0a1b.simg", &reference])
        .run()
        .exits(255)
        .stderr_has("FATAL:")
        .stderr_has("already exists");
}

#[test]
fn docker_and_oci_manifests_with_gzip_zstd_and_plain_layers_give_the_same_tree() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let layout = Layout::new(&s, "layout");
    let twice = files(&[("twice", b"same layer\n")]);
    layout.tag(layout.image(native(), &[twice.clone(), busybox(&s), twice], json!({"Cmd": ["cat", "/twice"]})));
    for (name, options, media_type) in [
        ("plain", &["--preserve-digests"][..], "layer.v1.tar\""),
        ("zstd", &["--dest-compress-format", "zstd"], "tar+zstd"),
        ("docker", &["--format", "v2s2"], "docker.image.rootfs.diff.tar.gzip"),
    ] {
        // skopeo remembers which forms of a layer a registry has, and would reuse one.
        s.bash(r#"rm -rf "$HOME/.local/share/containers""#).run().succeeds();
        let reference = registry.push_with(options, &layout.source(), name);
        s.command("skopeo").args(["inspect", "--raw", "--tls-verify=false", &reference]).run().stdout_has(media_type);
        s.gpurun(["--no-https", &reference]).run().prints("same layer\n");
    }
}

#[test]
fn an_index_gives_this_nodes_image_or_the_one_that_arch_names() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let layout = Layout::new(&s, "layout");
    let image = |name: &str| layout.image(name, &[files(&[("arch", name.as_bytes())])], json!({}));
    let mut attestation = image("unknown");
    attestation["platform"]["os"] = json!("unknown");
    layout.tag(layout.index(vec![attestation, image("s390x"), image(native())]));
    for source in [registry.push_with(&["--all"], &layout.source(), "multi"), layout.source()] {
        let script = r#"gpurun pull --no-https -F --sandbox "${@:2}" box "$1"; cat box/arch"#;
        s.bash(script).arg(&source).run().prints(native());
        s.bash(script).args([&source, "--arch", "s390x"]).run().prints("s390x");
        s.bash(script).args([&source, "--arch", "riscv64"]).run().exits(255).stderr_has("it has linux/s390x, linux/");
        s.gpurun(["exec", "--no-https", "--arch=s390x", &source, "true"])
            .run()
            .exits(255)
            .stderr_has("architecture s390x");
    }
    let single = registry.push(&layout.tag(image("s390x")).source(), "single");
    s.gpurun(["pull", "--no-https", "--arch", native(), &single]).run().exits(255).stderr_has("for s390x alone");
    s.gpurun(["pull", "--no-https", &single]).run().succeeds().stderr_has("warning: the image is for s390x alone");
}

#[test]
fn a_sif_that_apptainer_pushed_comes_back_byte_for_byte() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"), Apptainer);
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let script = r#"
        export APPTAINER_NO_HTTPS=1; "$REAL_APPTAINER" -s push -U "$IMG/docker.sif" "oras://$1/sif:2" >&2
        gpurun pull "oras://$1/sif:2"; cmp sif_2.sif "$IMG/docker.sif"; gpurun "oras://$1/sif:2"
        gpurun cache list -T oras | grep -c '^oras'; gpurun build -s box "oras://$1/sif:2"; cat box/etc/marker"#;
    s.bash(script).arg(registry.address()).run().prints(format!("{FIXTURE_OUTPUT}1\nfixture\n"));
}

#[test]
fn a_missing_image_or_registry_gets_its_cause_and_a_remedy() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let reference = registry.push_fixture();
    let pull = |words: &[&str]| s.gpurun(["pull"]).args(words).run();
    pull(&["--no-https", &format!("{reference}0")])
        .exits(255)
        .stderr_has("404 Not Found: manifest unknown")
        .stderr_has("name and tag");
    pull(&[&reference]).exits(255).stderr_has("does not speak TLS").stderr_has("--no-https");
    pull(&["app:1"]).exits(255).stderr_has("write docker://app:1");
    let (_bound, address) = super::server::closed_port();
    pull(&[&format!("docker://{address}/app")]).exits(255).stderr_has("connection refused").stderr_has("login node");
}

#[test]
fn a_terminal_gets_bars_and_a_log_gets_plain_lines() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"), Program("script"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let pull = format!("gpurun pull -F --disable-cache --no-https {}", registry.push_fixture());
    let log = s.bash(&pull).run();
    log.prints("")
        .stderr_lacks("\r")
        .stderr_lacks("\x1b")
        .check(log.stderr.matches(": done, ").count() == 3, "3 layers");
    let terminal =
        s.command("script").args(["-qec", &format!("stty cols 100 rows 24; {pull}"), "/dev/null"]).env("TERM", "xterm");
    terminal.run().succeeds().stdout_has("\x1b[").stdout_has("KiB").stdout_lacks(": done, ");
    s.bash(pull.replace("gpurun", "gpurun --quiet")).run().prints("").stderr_is("");
}

/// Serves the fixtures by name, with ranges. `/cut/NAME` drops the first connection halfway.
fn web_site() -> Server {
    Server::start(|request| {
        let name = request.target.split('?').next().unwrap().rsplit('/').next().unwrap();
        let Ok(body) = std::fs::read(fixture(name)) else {
            return if name == "login" { Reply::new(200, "<html>Sign in</html>") } else { Reply::new(404, "") };
        };
        let (size, tag) = (body.len(), format!("\"{}\"", digest(&body)));
        match request.header("range").filter(|_| request.header("if-range") == Some(&tag)) {
            _ if request.target.starts_with("/moved") => Reply::new(302, "").with("location", format!("../{name}")),
            Some(range) => {
                let start: usize = range.trim_matches(|it: char| !it.is_ascii_digit()).parse().unwrap();
                Reply::new(206, &body[start..]).with("content-range", format!("bytes {start}-{}/{size}", size - 1))
            }
            None if request.target.starts_with("/cut") => {
                Reply { ending: Ending::CutAfter(size / 2), ..Reply::new(200, body) }
            }
            None => Reply::new(200, body),
        }
        .with("etag", tag)
    })
}

#[test]
fn a_web_address_is_downloaded_once_resumed_and_checked() {
    require!(Fixtures);
    let (s, site) = (Scratch::new(), web_site());
    let script = r#"
        gpurun "$1/docker.sif"; gpurun pull "$1/docker.sif"; cmp docker.sif "$IMG/docker.sif"
        gpurun pull "$1/cut/def.sif?signature=secret"; cmp def.sif "$IMG/def.sif"; gpurun "$1/moved/oci.tar"; gpurun cache list >&2"#;
    let root = format!("http://{}", site.address);
    s.bash(script).arg(&root).run().prints(FIXTURE_OUTPUT.repeat(2)).stderr_lacks("secret");
    let methods = site.requests().into_iter().filter(|it| it.target == "/docker.sif").map(|it| it.method);
    assert_eq!(Vec::from_iter(methods), ["GET", "HEAD"]);
    for (name, cause) in [("login", "the download is a web page"), ("truncated.sif", "cut short"), ("absent", "404")] {
        s.gpurun(["pull", &format!("{root}/{name}")]).run().exits(255).stderr_has(cause);
        assert!(!s.path(name).exists());
    }
}
