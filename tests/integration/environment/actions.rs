//! Finding what to run.

use crate::support::*;

/// An image whose one program is `/echo`.
fn image_without_a_shell(scratch: &Scratch) {
    scratch.write("root/.singularity.d/env/90-environment.sh", "w=(a b); [[ ${w[1]} == b ]] && export WORD=${w[1]^^}");
    scratch.copy(fixture("rootfs/bin/busybox"), "root/echo");
}

#[test]
fn bash_syntax_and_dockers_runscript_need_no_shell_in_the_image() {
    require!(Fixtures);
    let scratch = Scratch::new();
    image_without_a_shell(&scratch);
    scratch.write_executable(
        "root/.singularity.d/runscript",
        "#!/bin/sh\nOCI_ENTRYPOINT=/echo\neval \"set $OCI_ENTRYPOINT $*\"\nexec \"$@\"\n",
    );
    scratch.gpurun(["run", "--eval", "root", "$WORD"]).run().prints("B\n");
}

#[test]
fn an_image_with_no_shell_says_so_when_one_is_needed() {
    require!(Fixtures);
    let scratch = Scratch::new();
    image_without_a_shell(&scratch);
    scratch.gpurun(["run", "root"]).run().exits(1).stderr_has("no runscript and no /bin/sh");
    scratch.gpurun(["shell", "root"]).run().exits(1).stderr_has("/bin/sh does not exist");
    scratch
        .singularity(["exec", "root", "true"])
        .run()
        .exits(255)
        .stderr_has("\"true\": executable file not found in $PATH");
}

#[test]
fn a_command_that_cannot_run_gets_its_cause_and_status_255() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write_executable("windows.sh", "#!/bin/sh\r\necho hello\r\n");
    scratch.write_executable("damaged", b"\x7fELF\0\0\0");
    scratch.copy("/bin/true", "dynamic");
    let cases = [
        ("/opt/app/noexec.sh", "permission denied"),
        ("/opt/app/badinterp", "its interpreter /no/such/interpreter is not in the container"),
        ("/opt", "is a directory"),
        ("/no/such", "no such file in the container"),
        ("./windows.sh", "carriage return"),
        ("./damaged", "it is damaged"),
        ("./dynamic", "dynamic loader"),
        ("windows.sh", "write ./windows.sh"),
        ("echo hello", "put sh -c before it"),
        ("--nv", "options go before the image"),
    ];
    for (command, cause) in cases {
        scratch
            .gpurun(["exec"])
            .arg(fixture("plain.sif"))
            .arg(command)
            .run()
            .exits(255)
            .stdout_is("")
            .stderr_has(cause);
    }
}

#[test]
fn an_app_brings_its_programs_variables_and_scripts() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let script = "gpurun run --app foo $IMG/def.sif a; gpurun run --app bar $IMG/def.sif; gpurun exec --app foo $IMG/def.sif footool";
    scratch.bash(script).run().prints("foo from-foo\n[a]\nbar unset\nfootool\n");
    scratch.bash("gpurun run --app nope $IMG/def.sif").run().exits(1).stderr_has("it has bar, foo");
    scratch.bash("gpurun test --app bar $IMG/def.sif").run().exits(1).stderr_has("the app bar has no test");
}

#[test]
fn run_and_shell_fall_back_to_the_images_shell() {
    require!(Fixtures, Part("bash"));
    let scratch = Scratch::new();
    scratch.bash("echo 'echo $0' | gpurun run $IMG/rootfs").run().prints("/bin/sh\n").stderr_has("no runscript");
    scratch.bash("echo 'echo $0 $SHELL' | gpurun shell $TOOLS/bash.sif").run().prints("/bin/bash /bin/bash\n");
    scratch
        .bash("echo 'echo $0' | gpurun shell -s /bin/zsh $IMG/plain.sif")
        .run()
        .prints("/bin/sh\n")
        .stderr_has("/bin/zsh");
}
