//! Each line of `verdicts.tsv`, as an image.

use super::root::*;
use crate::support::*;

fn build(root: &Root, [toolkit, sass, ptx, compat, also]: [&str; 5]) {
    let mut program = with_kernels(made_up(&format!("{sass},{ptx}").replace('?', "-")));
    match also {
        "driver-api" => program = Binary { source: r#"const char *driver = "libcuda.so.1";"#, ..Binary::default() },
        "cpu-pytorch" => {
            program = Binary::default();
            root.write(&format!("{PACKAGES}/torch/version.py"), "cuda = None\n")
                .write(&format!("{PACKAGES}/nvidia_ml_py-13.580.82.dist-info/METADATA"), "");
        }
        "cufft" => {
            let data = [b"other data".to_vec(), made_up("75"), made_up("90")].concat();
            root.compile("usr/lib/libcufft.so.12", Binary { data, ..with_kernels(made_up("75")) });
            program.needs = &["libcufft.so.12"];
        }
        "requirement" => {
            root.variables(&[("NVIDIA_REQUIRE_CUDA", "cuda>=11.8 brand=tesla,driver>=470,driver<471")]);
        }
        _ => assert_eq!(also, "-"),
    }
    root.compile("opt/app/solver", program);
    if toolkit.contains('.') {
        root.toolkit(toolkit);
    }
    if compat != "-" {
        root.write(&format!("usr/local/cuda/compat/libcuda.so.{compat}"), "driver");
    }
}

#[test]
fn every_example_gets_its_verdict_with_and_without_naming_the_program() {
    require!(Program("cc"));
    let examples = include_str!("verdicts.tsv").lines().filter(|line| !line.starts_with('#'));
    for line in examples {
        let columns: Vec<&str> = line.split('\t').collect();
        let [toolkit, sass, ptx, compat, also, driver, gpu, verdict, uses_compat, why] = columns[..] else {
            panic!("wrong columns in {line}")
        };
        println!("{line}");
        let scratch = Scratch::new();
        let root = Root::new(&scratch);
        build(&root, [toolkit, sass, ptx, compat, also]);
        for answer in [root.check(driver, gpu), root.check_program("/opt/app/solver", driver, gpu)] {
            assert_eq!(answer.is(verdict).0["compat"].is_string(), uses_compat == "yes");
            if let Some(error) = ["(35)", "(200)", "(209)", "(222)"].into_iter().find(|error| why.contains(error)) {
                answer.has("failure", &[error, r#""file":"/"#, r#""remedy":""#]);
            }
        }
    }
}
