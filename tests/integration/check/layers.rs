//! OCI images, which are read from their layers.

use serde_json::{Value, json};

use super::root::*;
use crate::store::layout::{Layout, tar};
use crate::store::registry::Registry;
use crate::store::server::{Ending, Server};
use crate::support::*;

#[test]
fn an_oci_image_is_read_from_its_layers_and_gives_the_report_of_its_tree() {
    require!(Program("cc"), Program("umoci"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    // Large enough for the later payloads to be left out.
    let mut large = made_up("80");
    let payload: u64 = 3 << 20;
    large[8..16].copy_from_slice(&(64 + payload).to_le_bytes());
    large[24..32].copy_from_slice(&payload.to_le_bytes());
    large.resize(16 + 64 + payload as usize, 7);
    let kernels = [large.repeat(5), made_up("80,90")].concat();
    root.python().package("solver", Binary { needs: &["libcudart.so.12"], ..with_kernels(kernels) });
    root.write("opt/cuda/libcudart.so.12", "").write("app/run.py", "import solver\n");
    root.package("old", with_kernels(made_up("35")));
    let make = format!(
        "umoci init --layout layout; umoci new --image layout:v1; umoci insert --rootless --image layout:v1 root /
         umoci insert --rootless --image layout:v1 --whiteout /{PACKAGES}/old; rm -r root/{PACKAGES}/old
         umoci config --image layout:v1 --config.env LD_LIBRARY_PATH=/opt/cuda"
    );
    scratch.bash(make).run().succeeds();
    for (gpu, verdict) in [("a100", "works"), ("h100", "works"), ("t4", "fails")] {
        for command in ["", "python /app/run.py"] {
            let of_tree = root.check_job(&format!("--env LD_LIBRARY_PATH=/opt/cuda root {command}"), "580", gpu);
            assert_eq!(root.check_job(&format!("oci:layout:v1 {command}"), "580", gpu).is(verdict).0, of_tree.0);
        }
    }
    scratch.bash("find . \"$GPURUN_CACHEDIR\" -name '*.sif' 2>/dev/null; true").run().stdout_is("");
    // The same variables, as a conversion writes them.
    scratch.bash("gpurun build image.sif oci:layout:v1").run().succeeds();
    root.check_job("image.sif", "580", "a100").is("works");
}

/// The x86-64 image has kernels for an A100 alone, and the Arm one for a GH200.
fn image_for(layout: &Layout, scratch: &Scratch, architecture: &str) -> Value {
    let (kernels, machine) = if architecture == "arm64" { ("90", 183) } else { ("80", 62) };
    let root = Root::new(scratch);
    root.toolkit("12.4").compile("opt/app", with_kernels(made_up(kernels)));
    let mut program = std::fs::read(root.path("opt/app")).unwrap();
    program[18] = machine;
    root.write("opt/app", program);
    layout.image(architecture, &[tar(scratch, "-C root .")], json!({"Entrypoint": ["/opt/app"]}))
}

#[test]
fn each_target_gets_the_image_for_its_processor_from_a_registry_or_a_layout() {
    require!(Program("cc"), Program("docker-registry"), Program("skopeo"));
    let scratch = Scratch::new();
    let (layout, registry) = (Layout::new(&scratch, "layout"), Registry::start(&scratch));
    let targets = ["gpu = 'a100'\narchitecture = 'x86_64'", "gpu = 'h100'\narchitecture = 'x86_64'", "gpu = 'gh200'"];
    scratch.write("cluster.toml", targets.map(|it| format!("[[target]]\ndriver = 580\n{it}\n")).concat());
    let cases: [(&[&str], &str, _); 3] = [
        (&["amd64", "arm64"], "zstd", ["works", "fails", "works"]),
        (&["amd64"], "gzip", ["works", "fails", "fails"]),
        (&["arm64"], "gzip", ["fails", "fails", "works"]),
    ];
    for (architectures, codec, expected) in cases {
        layout.tag(layout.index(architectures.iter().map(|it| image_for(&layout, &scratch, it)).collect()));
        let options = ["--all", "--dest-compress-format", codec];
        let reference = registry.push_with(&options, &layout.source(), &format!("app:{}", architectures.concat()));
        for image in [reference, layout.source()] {
            let outcome =
                scratch.gpurun(["check", "--no-https", "--format=json", "--targets=cluster.toml", &image]).run();
            let report = outcome.exits(1).stderr_lacks("warning").json();
            assert_eq!([0, 1, 2].map(|index| report["results"][index]["verdict"].clone()), expected, "{report:#}");
        }
    }
    scratch.bash("find \"$GPURUN_CACHEDIR\" -name '*.sif'").run().stdout_is("");
}

#[test]
fn an_image_for_one_target_that_cannot_be_read_is_an_error_and_no_verdict() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let layout = Layout::new(&scratch, "layout");
    let images = ["amd64", "arm64"].map(|it| image_for(&layout, &scratch, it));
    layout.tag(layout.index(images.to_vec()));
    std::fs::remove_file(layout.path.join("blobs").join(images[1]["digest"].as_str().unwrap().replace(':', "/")))
        .unwrap();
    scratch.gpurun(["check", "--gpu=a100", "--gpu=gh200", &layout.source()]).run().exits(2);
}

#[test]
fn the_parts_of_layers_go_to_a_disk_when_the_temporary_folder_is_in_memory() {
    require!(Root, Program("cc"));
    let scratch = Scratch::new();
    let layout = Layout::new(&scratch, "layout");
    Root::new(&scratch).compile("opt/libdata.so", Binary { data: vec![1; 1 << 20], ..Binary::default() });
    layout.tag(image_for(&layout, &scratch, "amd64"));
    let memory = scratch.mkdir("memory");
    let check = |flags: &str| {
        let job = scratch.bash(format!("gpurun check --gpu a100 {flags} {}", layout.source()));
        job.env("GPURUN_TMPDIR", &memory).prelude(format!("mount -t tmpfs -o size=64k none {memory:?}")).run()
    };
    check("").succeeds().stdout_has("works");
    check("--tmpdir memory").exits(2).stderr_has("space");
}

#[test]
fn a_layer_that_was_read_before_it_proved_damaged_gives_no_verdict() {
    require!(Program("cc"), Program("docker-registry"), Program("skopeo"));
    let scratch = Scratch::new();
    let (layout, registry) = (Layout::new(&scratch, "layout"), Registry::start(&scratch));
    let noise = (0..40_000_u32).flat_map(|it| xxhash_rust::xxh3::xxh3_64(&it.to_le_bytes()).to_le_bytes());
    Root::new(&scratch).write("a-noise", Vec::from_iter(noise));
    layout.tag(image_for(&layout, &scratch, "amd64"));
    registry.push_with(&["--dest-compress-format", "zstd"], &layout.source(), "app:1");
    let check = |image: &str| scratch.gpurun(["check", "--no-https", "--gpu=h100", image]).run();

    // The wait before the second try gives the check time to read the wrong bytes.
    let proxy = Server::before(registry.address(), |request, mut reply| {
        if request.repeat == 0 && reply.is_large() {
            reply.body[5000] ^= 1;
            reply.ending = Ending::CutAfter(reply.body.len() - 1);
        }
        reply
    });
    check(&proxy.app()).exits(1).stdout_has("only sm_80").stderr_has("its digest is");

    let damage = r#"printf wrong | dd conv=notrunc bs=1 seek=5000 of="$(find "$1" -type f -size +200k)""#;
    scratch.bash(damage).arg(scratch.cache()).run().succeeds();
    let before = proxy.requests().iter().filter(|request| request.is_for_blob()).count();
    check(&proxy.app()).exits(1).stdout_has("only sm_80");
    assert!(proxy.requests().iter().filter(|request| request.is_for_blob()).count() > before);

    scratch.bash(damage).arg(&layout.path).run().succeeds();
    check(&layout.source()).exits(2).stdout_is("").stderr_has("is damaged: its digest is");
}
