//! Images and registries that bend the specifications in ways that Go clients accept.

use serde_json::{Value, json};

use super::jobs::push;
use super::layout::{INDEX, Layout, MANIFEST, busybox, digest, files, native};
use super::registry::{FIXTURE_OUTPUT, Registry};
use super::server::{Reply, Server};
use crate::support::*;

const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";

#[test]
fn a_configuration_means_what_skopeo_takes_it_to_mean() {
    require!(Fixtures, Program("skopeo"));
    let s = Scratch::new();
    let (layout, layer) = (Layout::new(&s, "layout"), busybox(&s));
    let command = r#"["sh", "-c", "echo $WORD"]"#;
    for config in [
        format!(r#""config": {{"env": ["WORD=right"], "CMD": {command}, "labels": {{"a": "b"}}}}"#),
        r#""Config": {"Env": ["WORD=right"], "EntryPoint": ["sh", "-c"], "cmd": ["echo $WORD"]}"#.into(),
        format!(r#""config": {{"env": ["WORD=wrong"], "Env": ["WORD=right"]}}, "CONFIG": {{"Cmd": {command}}}"#),
        format!(
            r#""config": {{"Env": [null, "WORD=right"], "Cmd": {command}, "Entrypoint": null, "User": null,
            "Labels": {{"a": null, "b": "\ud800"}}, "Volumes": {{"/v": null}}, "ExposedPorts": null}}, "history": null"#
        ),
    ] {
        let root = format!(r#""RootFS": {{"type": "layers", "Diff_IDs": ["{}"]}}"#, digest(&layer));
        let config = format!(r#"{{"Architecture": "{}", "OS": "linux", {root}, {config}}}"#, native());
        layout.tag(layout.manifest(layout.blob(CONFIG, config), vec![layout.blob(LAYER, &layer)]));
        s.gpurun(["-q", "layout"]).run().prints("right\n").stderr_is("");
        let theirs = s.command("skopeo").args(["inspect", &layout.source()]).run().json();
        assert!(theirs["Env"].as_array().unwrap().contains(&json!("WORD=right")));
        let ours = s.gpurun(["inspect", "--json", "layout"]).run().json();
        for (name, value) in theirs["Labels"].as_object().into_iter().flatten() {
            assert_eq!(&ours["data"]["attributes"]["labels"][name], value);
        }
    }
}

#[test]
fn odd_entries_and_keys_in_an_index_or_a_manifest_do_not_stand_in_the_way() {
    require!(Fixtures);
    let s = Scratch::new();
    let layout = Layout::new(&s, "layout");
    let config = layout.blob(CONFIG, json!({"config": {"Cmd": "true"}}).to_string());
    let layer = layout.blob(LAYER, busybox(&s));
    let layer = json!({"Digest": layer["digest"], "annotations": null, "urls": null});
    let manifest = json!({"Config": config, "LAYERS": [layer], "manifests": null, "subject": {}});
    let mut image = layout.blob(MANIFEST, manifest.to_string());
    let absent = digest(b"absent");
    let odd = [
        Value::Null,
        json!({}),
        json!({"mediaType": "application/vnd.buildkit.cacheconfig.v0", "digest": absent, "size": -1}),
        json!({"mediaType": MANIFEST, "artifactType": "application/spdx+json", "digest": absent}),
        json!({"mediaType": MANIFEST, "digest": absent, "platform": {}}),
        json!({"mediaType": MANIFEST, "digest": "md5:x", "platform": {"os": "plan9", "architecture": null}}),
    ];
    let machine = std::env::consts::ARCH;
    for platform in [json!({"OS": "linux", "Architecture": native()}), json!({"architecture": machine}), Value::Null] {
        image["platform"] = platform;
        let index = json!({"SchemaVersion": 2, "Manifests": Vec::from_iter(odd.iter().chain([&image]))});
        layout.tag(layout.blob(INDEX, index.to_string()));
        s.gpurun(["layout"]).run().succeeds();
    }
}

#[test]
fn a_wrong_digest_header_on_a_tag_neither_stops_a_pull_nor_hides_a_move() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    for header in [digest(b"other"), "nonsense".into()] {
        let s = Scratch::new();
        let registry = Registry::start(&s);
        let proxy = Server::before(registry.address(), move |_, reply| reply.with("docker-content-digest", &header));
        for word in ["one", "two"] {
            push(&s, &registry, word);
            s.gpurun(["--no-https", &proxy.app()]).run().prints(format!("{word}\n"));
            s.gpurun(["--no-https", &proxy.app()]).run().prints(format!("{word}\n")).stderr_is("");
        }
    }
}

#[test]
fn a_foreign_layer_comes_from_its_address_verified_and_without_credentials() {
    require!(Fixtures);
    let s = Scratch::new();
    let (layout, foreign) = (Layout::new(&s, "layout"), files(&[("word", b"right\n")]));
    let content = foreign.clone();
    let site = Server::start(move |request| match &*request.target {
        "/layer" => Reply::new(200, content.clone()),
        "/changed" => Reply::new(200, files(&[("word", b"wrong\n")])),
        _ => Reply::new(401, "").with("www-authenticate", "Basic realm=r"),
    });
    let blobs = layout.path.join("blobs/sha256");
    let registry = Server::start(move |request| match request.header("authorization") {
        None => Reply::new(401, "").with("www-authenticate", "Basic realm=r"),
        Some(_) => std::fs::read(blobs.join(request.target.rsplit(':').next().unwrap()))
            .map_or(Reply::new(404, ""), |blob| Reply::new(200, blob)),
    });
    for (last, status, text) in [("layer", 0, "right\n"), ("changed", 255, "")] {
        let urls =
            ["ipfs://layer".into(), format!("http://{}/shut", site.address), format!("http://{}/{last}", site.address)];
        let media_type = "application/vnd.docker.image.rootfs.foreign.diff.tar.gzip";
        let layer = json!({"mediaType": media_type, "digest": digest(&foreign), "size": foreign.len(), "urls": urls});
        let image = layout.manifest(layout.blob(CONFIG, "{}"), vec![layout.blob(LAYER, busybox(&s)), layer]);
        let reference = format!("{}@{}", registry.app(), image["digest"].as_str().unwrap());
        for source in [reference, layout.tag(image).source()] {
            let job = s.gpurun(["exec", "--no-https", "--disable-cache", &source, "cat", "/word"]);
            job.env("DOCKER_USERNAME", "me").env("DOCKER_PASSWORD", "secret").run().exits(status).stdout_is(text);
        }
    }
    assert!(site.requests().iter().all(|request| request.header("authorization").is_none()));
}

#[test]
fn hard_links_of_aufs_keep_their_content_in_a_layer_that_umoci_added() {
    require!(Fixtures, Program("umoci"));
    let s = Scratch::new();
    let script = r#"
        mkdir -p l/.wh..wh.plnk l/opt; echo data > l/.wh..wh.plnk/7.8; chmod 750 l/.wh..wh.plnk/7.8
        ln l/.wh..wh.plnk/7.8 l/opt/a; ln l/opt/a l/opt/b; tar -C l -cf l.tar .wh..wh.plnk opt
        cp -r "$IMG/oci-single" oci; umoci raw add-layer --image oci:latest l.tar
        gpurun exec oci sh -c 'cat /opt/a; stat -c "%h %a" /opt/b; ls -A / | grep -c wh || true'"#;
    s.bash(script).run().prints("data\n2 750\n0\n");
}

#[test]
fn layers_that_skopeo_wrote_as_zstd_chunked_go_by_their_own_digest() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let script = r#"
        skopeo --insecure-policy copy -q --dest-compress --dest-compress-format zstd:chunked "docker-archive:$IMG/docker.tar" oci:z:1
        gpurun z"#;
    s.bash(script).run().prints(FIXTURE_OUTPUT);
    let registry = Registry::start(&s);
    let reference = registry.push_with(&["--preserve-digests"], "oci:z:1", "app:1");
    s.gpurun(["--no-https", &reference]).run().prints(FIXTURE_OUTPUT);
    let damage = r#"printf X | dd of="$(find z -size +100k)" bs=1 seek=300000 conv=notrunc; gpurun --disable-cache z"#;
    s.bash(damage).run().exits(255).stderr_has("its digest is sha256:");
}

#[test]
fn a_proxy_may_be_silent_before_a_layer_for_longer_than_elsewhere() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    registry.push_fixture();
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = std::sync::Mutex::new(released);
    let proxy = Server::before(registry.address(), move |_, reply| {
        if reply.is_large() {
            let _ = released.lock().unwrap().recv();
        }
        reply
    });
    let mut launch = s.gpurun(["--no-https", &proxy.app()]).time_limit(120).spawn();
    launch.wait_for("is silent; waiting up to 15 minutes");
    drop(release);
    launch.wait().prints(FIXTURE_OUTPUT);
    assert_eq!(proxy.requests().len(), 5);
}
