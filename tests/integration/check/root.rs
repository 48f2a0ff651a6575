//! Builds a small image's tree, and asks `gpurun check` about it.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::*;

pub const PACKAGES: &str = "usr/local/lib/python3.12/site-packages";
/// What stays of a static runtime in a stripped program.
pub const STATIC_RUNTIME: &str = r#"const char *mark = "libcuda.so.1: CUDA driver version is insufficient for it";"#;

pub fn package(path: &str) -> String {
    format!("{PACKAGES}/{path}")
}

/// One of the fatbins that nvcc built.
pub fn real(name: &str) -> Vec<u8> {
    std::fs::read(repository(format!("tests/integration/check/fatbins/{name}.fatbin"))).unwrap()
}

/// A container with the headers of such entries as `80`, `90a`, `100z` (zstd) and `80@8.4` (PTX), and no real code.
pub fn made_up(entries: &str) -> Vec<u8> {
    let mut body = Vec::new();
    for entry in entries.split(',').filter(|entry| *entry != "-") {
        let (target, isa) = entry.split_once('@').unwrap_or((entry, "1.7"));
        let (major, minor) = isa.split_once('.').unwrap();
        let flag = |(letter, flag): (char, u64)| if target.contains(letter) { flag } else { 0 };
        let flags: u64 = [('a', 0x10_0000), ('f', 0x20_0000), ('z', 0x8000)].map(flag).iter().sum();
        let mut header = [0; 72];
        let mut put =
            |offset: usize, number: u64| header[offset..offset + 4].copy_from_slice(&(number as u32).to_le_bytes());
        put(0, 0x0101_0000 + if entry.contains('@') { 1 } else { 2 });
        put(4, 64);
        put(8, 8);
        put(24, major.parse::<u64>().unwrap() << 16 | minor.parse::<u64>().unwrap());
        put(28, target.trim_end_matches(['a', 'f', 'z']).parse().unwrap());
        put(40, flags | 0x11);
        body.extend(header);
    }
    [&b"\x50\xed\x55\xba\x01\x00\x10\x00"[..], &(body.len() as u64).to_le_bytes(), &body].concat()
}

/// A program or a library for the C compiler to make.
#[derive(Default)]
pub struct Binary<'a> {
    /// For `.nv_fatbin`.
    pub kernels: Vec<u8>,
    /// For `__nv_relfatbin`.
    pub relocatable: Vec<u8>,
    /// For `.ldata`.
    pub data: Vec<u8>,
    pub needs: &'a [&'a str],
    pub flags: &'a [&'a str],
    pub source: &'a str,
}

pub fn with_kernels(kernels: Vec<u8>) -> Binary<'static> {
    Binary { kernels, ..Binary::default() }
}

pub fn needing<'a>(needs: &'a [&'a str]) -> Binary<'a> {
    Binary { needs, ..Binary::default() }
}

/// The folder `root` of a scratch folder.
pub struct Root<'a> {
    pub scratch: &'a Scratch,
}

impl<'a> Root<'a> {
    pub fn new(scratch: &'a Scratch) -> Self {
        scratch.mkdir("root");
        Root { scratch }
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.scratch.path("root").join(path)
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> &Self {
        self.scratch.write_executable(self.path(path), contents);
        self
    }

    pub fn link(&self, path: &str, to: &str) -> &Self {
        self.scratch.mkdir(self.path(path).parent().unwrap());
        symlink(to, self.path(path)).unwrap();
        self
    }

    /// Sets variables as a SIF that was converted from a Docker image does.
    pub fn variables(&self, variables: &[(&str, &str)]) -> &Self {
        let lines = variables.iter().map(|(name, value)| format!("export {name}=\"${{{name}:-\"{value}\"}}\"\n"));
        self.write(".singularity.d/env/10-docker2singularity.sh", lines.collect::<String>())
    }

    /// A toolkit of which only the runtime's name is real.
    pub fn toolkit(&self, version: &str) -> &Self {
        self.write(&format!("usr/local/cuda/lib64/libcudart.so.{version}.99"), "")
    }

    /// PyTorch's wheel, with its runtime's.
    pub fn pytorch(&self, packages: &str, cuda: &str, kernels: Vec<u8>) -> &Self {
        let major = cuda.split('.').next().unwrap();
        self.write(&format!("{packages}/torch/version.py"), format!("debug = False\ncuda: Optional[str] = '{cuda}'\n"))
            .write(&format!("{packages}/nvidia/cuda_runtime/lib/libcudart.so.{major}"), "")
            .compile(&format!("{packages}/torch/lib/libtorch_cuda.so"), with_kernels(kernels))
    }

    /// A program prints `ran`.
    pub fn compile(&self, path: &str, binary: Binary) -> &Self {
        let work = tempfile::tempdir().unwrap();
        let cc = |arguments: &[&str]| {
            let status = Command::new("cc").current_dir(work.path()).args(arguments).status().unwrap();
            assert!(status.success(), "cc {arguments:?}");
        };
        let mut source =
            format!("int puts(const char *);\nint main(void) {{ return puts(\"ran\") < 0; }}\n{}\n", binary.source);
        for (section, bytes) in
            [(".nv_fatbin", &binary.kernels), ("__nv_relfatbin", &binary.relocatable), (".ldata", &binary.data)]
        {
            if !bytes.is_empty() {
                std::fs::write(work.path().join(section), bytes).unwrap();
                source +=
                    &format!(r#"asm(".pushsection {section},\"aw\"; .align 8; .incbin \"{section}\"; .popsection");"#);
            }
        }
        std::fs::write(work.path().join("main.c"), source).unwrap();
        for soname in binary.needs {
            cc(&["-shared", "-nostdlib", "-xassembler", "/dev/null", &format!("-Wl,-soname,{soname}"), "-o", soname]);
        }
        let needs: Vec<String> = binary.needs.iter().map(|soname| format!("-l:{soname}")).collect();
        let kind: &[&str] = if path.contains(".so") { &["-shared", "-fPIC"] } else { &[] };
        let needs: Vec<&str> = needs.iter().map(String::as_str).collect();
        cc(&[&["main.c", "-o", "out", "-L.", "-Wl,--no-as-needed"], kind, &needs, binary.flags].concat());
        self.write(path, std::fs::read(work.path().join("out")).unwrap())
    }

    /// Packs the tree into `image.sqfs`.
    pub fn pack(&self) -> PathBuf {
        let image = self.scratch.path("image.sqfs");
        let mut mksquashfs = Command::new("mksquashfs");
        mksquashfs.arg(self.path("")).arg(&image).args(["-noappend", "-quiet", "-no-progress", "-processors", "1"]);
        assert!(mksquashfs.status().unwrap().success());
        image
    }

    #[track_caller]
    pub fn check(&self, driver: &str, gpu: &str) -> Answer {
        check(self.scratch, &self.path(""), driver, gpu, None)
    }

    /// `words` are the flags of the launch, the image and the command, for bash.
    #[track_caller]
    pub fn check_job(&self, words: &str, driver: &str, gpu: &str) -> Answer {
        let outcome =
            self.scratch.bash(format!("gpurun check --format=json --driver {driver} --gpu '{gpu}' {words}")).run();
        outcome.check(outcome.json()["error"].is_null(), "the check is made");
        Answer(outcome.json()["results"][0].clone())
    }

    /// A system with a C library, and Python with the folder [`PACKAGES`].
    pub fn python(&self) -> &Self {
        self.write("usr/local/bin/python3.12", "").link("usr/local/bin/python", "python3.12").write("lib/libc.so.6", "")
    }

    /// A package with one compiled module.
    pub fn package(&self, name: &str, module: Binary) -> &Self {
        self.write(&package(&format!("{name}/__init__.py")), "")
            .compile(&package(&format!("{name}/_C.abi3.so")), module)
    }

    /// What pip records of a package.
    pub fn record(&self, name_and_version: &str, requirements: &[&str]) -> &Self {
        let lines: String = requirements.iter().map(|it| format!("Requires-Dist: {it}\n")).collect();
        self.write(&package(&format!("{name_and_version}.dist-info/METADATA")), lines)
    }

    #[track_caller]
    pub fn check_program(&self, program: &str, driver: &str, gpu: &str) -> Answer {
        check(self.scratch, &self.path(""), driver, gpu, Some(program))
    }
}

/// The result for one target.
pub struct Answer(pub Value);

#[track_caller]
pub fn check(scratch: &Scratch, image: &Path, driver: &str, gpu: &str, program: Option<&str>) -> Answer {
    let outcome =
        scratch.gpurun(["check", "--format=json", "--driver", driver, "--gpu", gpu]).arg(image).args(program).run();
    let result = outcome.json()["results"][0].clone();
    outcome.exits((result["verdict"] == "fails" || result["verdict"] == "no-cuda").into());
    Answer(result)
}

impl Answer {
    #[track_caller]
    pub fn is(&self, verdict: &str) -> &Self {
        assert_eq!(self.0["verdict"], verdict, "{:#}", self.0);
        self
    }

    /// One reason has this severity and all these texts.
    #[track_caller]
    pub fn has(&self, severity: &str, texts: &[&str]) -> &Self {
        let matches = |it: &Value| it["severity"] == severity && texts.iter().all(|text| it.to_string().contains(text));
        assert!(self.0["reasons"].as_array().unwrap().iter().any(matches), "no {severity} has {texts:?}: {:#}", self.0);
        self
    }
}
