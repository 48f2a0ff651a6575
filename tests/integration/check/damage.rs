//! Damaged ELF files, fatbins and file systems.

use gpurun::{
    CheckedJob, CheckedRoot, Container, Contents, Depth, Gpu, Image, Inspector, Target, Verdict, Version, View, judge,
};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::root::*;
use crate::support::*;

const NEW: &str = "580.65.06";

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Default::default()
    })
}

#[test]
fn a_damaged_fatbin_is_unknown_in_the_program_and_a_note_elsewhere() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let with_bytes = |offset: usize, bytes: &[u8]| {
        let mut fatbin = real("12.0-sm_80");
        fatbin[offset..offset + bytes.len()].copy_from_slice(bytes);
        fatbin
    };
    let endless = made_up(&["80"; 2000].join(","));
    let cut_short = real("12.0-sm_80")[..100].to_vec();
    root.toolkit("12.0").compile("app", with_kernels(real("12.0-sm_80")));
    for fatbin in [
        with_bytes(0, b"junk"),
        with_bytes(8, &[0xff; 8]),
        with_bytes(20, &[0; 12]),
        with_bytes(24, &[0xff; 8]),
        endless,
        cut_short,
    ] {
        root.compile("opt/libbad.so", with_kernels(fatbin));
        root.check_program("/opt/libbad.so", NEW, "h100").is("unknown").has("unknown", &["fatbin", "/opt/libbad.so"]);
        root.check(NEW, "a100").is("works").has("note", &["cannot be read", "/opt/libbad.so"]);
    }
}

#[test]
fn a_file_that_is_cut_short_or_no_program_is_unknown() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.compile("app", with_kernels(real("12.0-sm_80")));
    let whole = std::fs::read(root.path("app")).unwrap();
    for length in [0, 10, 64, 1000, whole.len() - 100] {
        root.write("app", &whole[..length]).check_program("/app", NEW, "a100").is("unknown");
    }
    root.pytorch(PACKAGES, "12.4", made_up("80"))
        .write(&format!("{PACKAGES}/torch/lib/libtorch_cuda.so"), &whole[..1000]);
    root.check(NEW, "a100").is("unknown").has("unknown", &["libtorch_cuda.so"]);
}

#[test]
fn a_program_without_section_headers_is_still_read() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let mut program = std::fs::read(root.compile("app", with_kernels(real("12.0-sm_80"))).path("app")).unwrap();
    program[40..48].fill(0);
    root.write("app", program).check(NEW, "a100").is("works");
    root.check(NEW, "h100").is("fails");
}

#[test]
fn a_damaged_file_system_is_never_no_cuda() {
    require!(Program("cc"), Program("mksquashfs"));
    let scratch = Scratch::new();
    let image = Root::new(&scratch).compile("app", with_kernels(real("12.0-sm_80"))).pack();
    let mut bytes = std::fs::read(&image).unwrap();
    bytes[100..400].fill(0xaa);
    std::fs::write(&image, bytes).unwrap();
    check(&scratch, &image, NEW, "a100", None).is("unknown").has("unknown", &["/app"]);
}

#[test]
fn no_change_to_a_real_fatbin_takes_the_reader_outside_it() {
    let fatbins = ["12.0-lz4", "13.0-zstd", "13.0-sm_90a"].map(real);
    let changes = prop::collection::vec((0..400usize, any::<u8>()), 1..8);
    let property = |(index, changes): (usize, Vec<(usize, u8)>)| {
        let mut bytes = fatbins[index].clone();
        changes.into_iter().for_each(|(position, byte)| bytes[position] = byte);
        let contents = Contents::of_bytes(&bytes);
        if let Ok(container) = Container::read(contents, 0, u64::MAX) {
            prop_assert!(container.end <= contents.size);
            let toolkit = container.sample.and_then(|sample| sample.origin(contents).toolkit);
            prop_assert!(toolkit.is_none_or(|toolkit| toolkit.major < 256));
        }
        Ok(())
    };
    runner(2000).run(&(0..fatbins.len(), changes), property).unwrap();
}

#[test]
fn no_change_to_a_programs_tables_makes_it_work_on_a_gpu_that_it_has_no_code_for() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let whole = std::fs::read(root.compile("app", with_kernels(real("12.0-sm_80"))).path("app")).unwrap();
    let target = Target { driver: NEW.parse().ok(), gpu: Gpu::named("h100").ok(), architecture: None };
    let changes = prop::collection::vec((-2200..800isize, any::<u8>()), 1..60);
    let property = |changes: Vec<(isize, u8)>| {
        let mut bytes = whole.clone();
        changes
            .into_iter()
            .for_each(|(position, byte)| bytes[position.rem_euclid(whole.len() as isize) as usize] = byte);
        std::fs::write(root.path("app"), bytes).unwrap();
        let image = Image::open(&root.path("")).unwrap();
        let (image, job) =
            (CheckedRoot::of(&image), CheckedJob { command: vec!["/app".into()], ..CheckedJob::default() });
        let view = View::new(image.tree.clone(), &job);
        let (facts, _) = Inspector::new(&view, &image, &job, Depth::Full, &[Version::new(9, 0)]).facts();
        prop_assert!(judge(&facts, &target).verdict != Verdict::Works);
        Ok(())
    };
    runner(300).run(&changes, property).unwrap();
}

#[test]
fn an_excerpt_of_a_changed_fatbin_holds_only_its_own_bytes_in_order() {
    let whole = ["12.0-lz4", "13.0-zstd"].map(real).concat();
    let changes = prop::collection::vec((0..200usize, any::<u8>()), 0..6);
    let property = |(length, changes): (usize, Vec<(usize, u8)>)| {
        let (mut bytes, mut end) = (whole.clone(), 0);
        changes.into_iter().for_each(|(position, byte)| bytes[position] = byte);
        bytes.truncate(length);
        let mut keep = |offset: u64, part: &[u8]| {
            assert!(offset >= end && bytes[offset as usize..].starts_with(part));
            end = offset + part.len() as u64;
            Ok(())
        };
        gpurun::excerpt::copy("kernels".as_ref(), length as u64, &mut &bytes[..], &mut keep).unwrap();
        Ok(())
    };
    runner(2000).run(&(0..whole.len(), changes), property).unwrap();
}

#[test]
fn any_text_is_read_as_python() {
    let text = r#"(import|from|def|class|if|async|é|a|\.|\\|'|'''|"|\(|\)|:|,|;|#| |\n){0,40}"#;
    let property = |text: String| {
        prop_assert!(gpurun::PythonSource::parse(&text).imports.len() <= text.len());
        Ok(())
    };
    runner(2000).run(&text, property).unwrap();
}
