//! The job's command line: scripts, their imports, launchers and wrappers, binds and variables.

use super::root::*;
use crate::support::*;

const NEW: &str = "580.65.06";

/// On an H100, `good` works and `bad` fails.
fn two_packages(scratch: &Scratch) -> Root<'_> {
    let root = Root::new(scratch);
    root.python().toolkit("12.4");
    root.package("good", with_kernels(made_up("80,90"))).package("bad", with_kernels(made_up("70,80")));
    scratch.write("use_good.py", "import good\n");
    scratch.write("use_bad.py", "import bad\n");
    root
}

#[test]
fn the_imports_of_a_script_and_of_the_users_modules_choose_the_packages() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = two_packages(&scratch);
    scratch.write("project/__init__.py", "");
    scratch.write("project/model.py", "from .layers import dense\n");
    scratch.write("project/layers.py", "from bad import ops\n");
    root.write(&package("wrapper/__init__.py"), "from . import core\n")
        .write(&package("wrapper/core.py"), "import bad\n");
    root.write(&package("plain/__init__.py"), "").write(&package("lazy/__init__.py"), "");
    root.record("lazy-1.0", &["bad>=1"]);
    root.write(&package("silent/__init__.py"), "import bad\n").record("silent-1.0", &[]);
    scratch.write("demo.py", "if __name__ == '__main__':\n    import bad\n");
    scratch.write("code.py", "import bad\n");
    scratch.write("lib/vendored.py", "import bad\n");
    let cases = [
        ("import good", "works"),
        ("import good, bad", "fails"),
        ("import good\nfrom project.model import Net", "fails"),
        ("import good, wrapper", "fails"),
        ("import lazy", "fails"),
        ("import good, lazy", "works"),
        ("import good\n# import bad\n'''\nimport bad\n'''", "works"),
        ("import good\ntry:\n    import bad\nexcept ImportError:\n    pass", "unknown"),
        ("import good\ndef main():\n    import bad\nif __name__ == '__main__':\n    main()", "fails"),
        ("import good\ndef export():\n    import bad", "unknown"),
        ("import good\ndef work(rank):\n    import bad\nspawn(work, nprocs=2)", "fails"),
        ("import good\ndef old():\n    import bad\n{'old': old, 'new': print}[mode]()", "unknown"),
        ("import good\ndef old():\n    import bad\nparser.set_defaults(func=old)", "unknown"),
        ("import good\ndef old():\n    import bad\n[old() for _ in range(2)]", "fails"),
        ("import good\ndef main():\n    if quick:\n        return 0\n    import bad\nmain()", "unknown"),
        ("import good\ndef first():\n    return 0\nimport bad", "fails"),
        ("import good, sys\nsys.path += ['lib']\nimport vendored", "fails"),
        ("import good, subprocess, sys\nsubprocess.run([sys.executable, 'use_bad.py'])", "unknown"),
        ("import good, os\nos.system(f'python demo.py --seed {seed}')", "unknown"),
        ("import good, subprocess\nsubprocess.run(['git', 'status', 'use_good.py'])", "works"),
        ("import good\nprint('see use_bad.py')", "works"),
        ("import os, plain", "no-cuda"),
        ("import absent", "unknown"),
        ("import torch", "fails"),
        ("import good, absent", "unknown"),
        ("import bad, absent", "fails"),
        ("import good, silent", "fails"),
        ("import good, demo", "works"),
        ("import good, code", "fails"),
        ("import good, sys\nsys.path.append('lib')\nimport vendored", "fails"),
        ("import good, importlib, sys\nimportlib.import_module(sys.argv[1])", "unknown"),
        ("import good, contextlib\nwith contextlib.suppress(Exception):\n    import bad", "unknown"),
        ("import subprocess\nsubprocess.run('solver')", "unknown"),
        ("import importlib, sys\nimportlib.import_module(sys.argv[1])", "unknown"),
        ("\u{feff}import good\r\nimport bad\r\n", "fails"),
        ("import good # first\rimport bad\r", "fails"),
    ];
    for (script, verdict) in cases {
        println!("{script}");
        scratch.write("train.py", script);
        root.check_job("root python train.py --lr 0.1", NEW, "h100").is(verdict);
    }
    root.check_job("root python -m demo", NEW, "h100").is("fails");
    scratch.bash("gpurun check --gpu h100 root python absent.py").run().exits(2).stderr_has("absent.py");
}

#[test]
fn an_absent_import_does_not_let_an_image_without_cuda_pass() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python();
    root.check_job("root python -c 'import absent'", NEW, "h100").is("no-cuda");
}

#[test]
fn each_command_of_a_wrapper_counts_for_what_it_is() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = two_packages(&scratch);
    root.write("usr/local/bin/torchrun", "#!/usr/local/bin/python\n");
    root.write(&package("pytest/__init__.py"), "");
    scratch.write("helper.py", "import subprocess\nsubprocess.run('git')\n");
    scratch.write("sub/inner.py", "import good\n");
    let cases = [
        ("python helper.py; python use_bad.py", "fails"),
        ("module purge; python use_bad.py", "fails"),
        ("module load cuda; python use_bad.py", "unknown"),
        ("for s in use_good.py use_bad.py; do python $s; done", "fails"),
        ("for s in use_good use_bad; do python $s.py; done", "fails"),
        ("python use_good.py; LOSS=$(python use_bad.py)", "fails"),
        ("set -- use_bad.py; python use_good.py; python \"$@\"", "fails"),
        ("python use_good.py; python use_bad.py || true", "unknown"),
        ("python use_good.py; python use_bad.py || exit 1", "fails"),
        ("(cd sub; python inner.py); python use_good.py", "works"),
        ("pushd sub; python inner.py; popd; python use_good.py", "works"),
        ("cd sub; python inner.py; cd -; python use_good.py", "works"),
        ("env -C sub python inner.py; python use_good.py", "works"),
        ("cd $PROJECT; python use_bad.py", "fails"),
        ("python use_good.py; until python use_bad.py; do sleep 1; done", "fails"),
        ("trap 'cd /' EXIT; python use_good.py", "works"),
        ("python use_good.py; trap 'python use_bad.py' EXIT", "unknown"),
        ("python - <<END\nimport good\nprint($SEED)\nEND", "works"),
        ("python use_good.py; python <use_bad.py", "fails"),
        ("python use_good.py <use_bad.py", "works"),
        ("python use_good.py; bash <<'END'\npython use_bad.py\nEND", "fails"),
        ("python use_good.py; python \"$SCRIPT\"", "unknown"),
        ("python use_good.py; python -m $MODULE", "unknown"),
        ("python use_good.py; python -c \"import $MODULE\"", "unknown"),
        ("python use_good.py; torchrun $CODE/train.py", "unknown"),
        ("for script in use_*.py; do python $script; done", "unknown"),
        ("python use_good.py\nexit $?\npython use_bad.py", "works"),
        ("python use_good.py; (exit 0); [ -f done ] && exit; exit | cat; python use_bad.py", "fails"),
        ("sh -c 'python use_good.py; exit'; python use_bad.py", "fails"),
        ("python --check-hash-based-pycs never use_bad.py", "fails"),
        ("python -m pytest -m slow use_good.py use_bad.py::test_it", "fails"),
        ("ln -s python ~/bin/python2; python2 use_good.py", "unknown"),
        ("if [ -f extra.py ]; then python extra.py; fi; python use_good.py", "works"),
    ];
    for (script, verdict) in cases {
        println!("{script}");
        scratch.write("job.sh", script);
        root.check_job("root bash job.sh", NEW, "h100").is(verdict);
    }
    for (command, absent) in [
        ("bash -c 'python2 use_good.py'", "no python2 on its PATH"),
        ("env A=1 python2 use_good.py", "no python2 on its PATH"),
        ("torchrun --standalone absent.py use_good.py", "absent.py"),
    ] {
        scratch.bash(format!("gpurun check --gpu h100 root {command}")).run().exits(2).stderr_has(absent);
    }
}

#[test]
fn launchers_and_wrapper_scripts_are_seen_through() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = two_packages(&scratch);
    root.write(&package("runner/__init__.py"), "")
        .write("usr/local/bin/torchrun", "#!/usr/local/bin/python\nimport runner\n");
    root.write(
        "usr/local/bin/job",
        "#!/bin/bash\nset -e\nmain() { exec python -u \"$@\"; }\necho start; main \"$1\"\n",
    );
    scratch
        .write("sub/job.sh", "HERE=$(cd \"$(dirname \"$0\")\" && pwd)\ncd \"$HERE/..\" && ${PYTHON:-python} $1.py\n");
    let commands = [
        "NAME.py",
        "python -u -W ignore -X dev NAME.py",
        "python -m NAME",
        "python -c 'import NAME'",
        "torchrun --nproc-per-node 4 NAME.py --resume other.py",
        "torchrun --standalone -m NAME",
        "torchrun -m --nproc-per-node gpu --standalone NAME --resume other.py",
        "python -m runner.launch NAME.py",
        "env A=1 timeout 5h mpirun -np 4 python NAME.py",
        "bash -lc 'cd . && python NAME.py | tee log'",
        "bash -c 'cd $SLURM_SUBMIT_DIR; seq 3 | xargs -n 1 flock lock python NAME.py'",
        "job NAME.py",
        "bash sub/job.sh NAME",
        "python $PWD/NAME.py",
    ];
    for command in commands {
        for (name, verdict) in [("use_good", "works"), ("use_bad", "fails")] {
            println!("{command}");
            root.check_job(&format!("root {}", command.replace("NAME", name)), NEW, "h100").is(verdict);
        }
    }
    root.check_job("root sh -c 'source $VENV/bin/activate; python use_bad.py'", NEW, "h100").is("unknown");
    root.write(".singularity.d/runscript", "#!/bin/sh\nexec python -c 'import bad'\n").check(NEW, "h100").is("fails");
}

#[test]
fn a_wrapper_that_computes_its_programs_folder_stands_for_all_the_builds() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.toolkit("12.4").write("opt/md/bin/md", "#!/bin/bash\nexec \"$(pick)/md\" \"$@\"\n");
    root.compile("opt/md/bin.SSE/md", with_kernels(made_up("80"))).compile("opt/other", with_kernels(made_up("90")));
    root.compile("opt/md/bin.AVX/md", with_kernels(made_up("80")));
    root.check_program("/opt/md/bin/md", NEW, "a100").is("works");
    root.check_program("/opt/md/bin/md", NEW, "h100").is("fails");
}

#[test]
fn binds_overlays_and_variables_change_what_the_job_finds() {
    require!(Program("cc"), Program("mksquashfs"));
    let scratch = Scratch::new();
    let root = two_packages(&scratch);
    let rebuilt = with_kernels(made_up("90"));
    root.compile(&format!("../layer/upper/{PACKAGES}/bad/_C.abi3.so"), rebuilt);
    root.link("../layer/upper/usr/local/bin/python", "python3.12");
    scratch.write("layer/upper/usr/local/pyvenv.cfg", "");
    scratch.bash("mksquashfs layer/upper layer.sqfs -quiet -no-progress").run().succeeds();
    let cases = [
        ("root python", "fails"),
        ("--overlay layer root python", "works"),
        ("--overlay layer.sqfs root python", "works"),
        ("--bind layer/upper/usr/local:/venv --bind root/usr/local/bin:/venv/bin root /venv/bin/python", "works"),
        (&format!("--bind layer/upper/{PACKAGES}:/site-packages --env PYTHONPATH=/site-packages root python"), "works"),
        (&format!("--bind layer.sqfs:/{PACKAGES}/bad:image-src=/{PACKAGES}/bad root python"), "works"),
    ];
    scratch.write("train.py", "import bad\n");
    for (words, verdict) in cases {
        println!("{words}");
        root.check_job(&format!("{words} train.py"), NEW, "h100").is(verdict);
    }
    scratch.bash("gpurun check --gpu h100 --bind absent root python").run().exits(2).stderr_has("cannot bind");
}

#[test]
fn the_images_scripts_give_the_loaders_path() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().write("opt/cuda/lib/libcudart.so.12", "").write("opt/conda/envs/ml/conda-meta/history", "");
    root.write("opt/conda/envs/ml/etc/conda/activate.d/a.sh", "export LD_LIBRARY_PATH=$CONDA_PREFIX/../../../cuda/lib");
    root.compile("app", Binary { needs: &["libcudart.so.12"], ..with_kernels(made_up("90")) });
    let cases = [
        ("", "fails"),
        ("# LD_LIBRARY_PATH=/opt/cuda/lib", "fails"),
        (r#"export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:-"/opt/cuda/lib"}""#, "works"),
        (r#"[ -n "${LD_LIBRARY_PATH-}" ] || LD_LIBRARY_PATH='/opt/cuda/lib'; export LD_LIBRARY_PATH"#, "works"),
        ("TOP=/opt/cuda\n  export LD_LIBRARY_PATH=/a:${TOP}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} # why", "works"),
        (". /opt/conda/etc/profile.d/conda.sh\nconda activate ml", "works"),
        ("export LD_LIBRARY_PATH=$(python -c 'print(1)')", "unknown"),
        (&format!("X=a\n{}Y={}", "X=$X$X$X\n".repeat(100), "${Z:-".repeat(50_000)), "unknown"),
        ("f() { f; f; f; f; f; f; f; }; f; . /.singularity.d/env/90-environment.sh", "fails"),
    ];
    for (script, verdict) in cases {
        root.write(".singularity.d/env/90-environment.sh", script).check_program("/app", NEW, "h100").is(verdict);
    }
}

#[test]
fn an_image_of_enroots_is_followed_through_its_variables_folder_and_entry_point() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = two_packages(&scratch);
    root.write("opt/extra/settings.py", "import bad\n").write("app/use_good.py", "import good, settings\n");
    root.write("etc/environment", "PYTHONPATH=/opt/extra\n").write("bin/sh", "");
    let imported = "mkdir -p \"/app\" 2> /dev/null\ncd \"/app\" && unset OLDPWD || exit 1\n\
        if [ -s /etc/rc.local ]; then\n. /etc/rc.local\nfi\n\
        if [ $# -gt 0 ]; then\nexec 'python' \"$@\"\nelse\nexec 'python' 'use_good.py'\nfi\n";
    for rc in [imported, "cd /app\nexec python use_good.py\n"] {
        root.write("etc/rc", rc).pack();
        root.check_job("image.sqfs", NEW, "H100").is("fails");
        root.check_job("image.sqfs python use_good.py", NEW, "H100").is("works");
        root.check_job("image.sqfs python /app/use_good.py", NEW, "H100").is("fails");
    }
}
