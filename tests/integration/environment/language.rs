//! The interpreter against real bash. Each case of `scripts/` is sourced by both, in the same image.

use super::with_script;
use crate::support::*;

fn agrees_with_bash(cases: &str) {
    require!(Fixtures, Part("bash"));
    let scratch = Scratch::new();
    let mut differences = String::new();
    for (index, case) in cases.split("### ").skip(1).enumerate() {
        let (name, script) = case.split_once('\n').unwrap();
        let script = scratch.write(format!("{index}.sh"), script);
        let run = |side: &str, line: &str| {
            let folder = scratch.mkdir(format!("{index}-{side}"));
            scratch.bash(line).arg(&script).arg(tool("bash")).cwd(folder).run()
        };
        let ours = run("ours", r#"gpurun -B "$1:/.singularity.d/env/92-test.sh" "$2" true"#);
        let theirs = run("bash", r#"gpurun "$2" bash -c '. "$0"; true' "$1""#);
        assert!(!theirs.stdout.is_empty(), "{name}: {}", theirs.stderr);
        if (&ours.stdout, ours.status) != (&theirs.stdout, theirs.status) {
            differences += &format!("== {name}\n-- bash\n{}-- gpurun\n{}{}", theirs.stdout, ours.stdout, ours.stderr);
        }
    }
    assert!(differences.is_empty(), "{differences}");
}

#[test]
fn words_expand_as_in_bash() {
    agrees_with_bash(include_str!("scripts/words.cases"));
}

#[test]
fn commands_run_as_in_bash() {
    agrees_with_bash(include_str!("scripts/commands.cases"));
}

#[test]
fn a_script_reads_the_same_however_an_editor_saved_it() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let script = "\u{feff}export A=1\r\n\r\nif true; then\r\n  export B=\\\r\n2\r\nfi";
    with_script(&scratch, script, "show A B").prints("A=<1>\nB=<2>\n").stderr_is("");
}

#[test]
fn a_syntax_error_is_reported_with_its_line_and_the_job_still_runs() {
    require!(Fixtures);
    let scratch = Scratch::new();
    with_script(&scratch, "export A=1\n\nexport B=\"open\nexport C=3\n", "show A C")
        .prints("A=<1>\nC unset\n")
        .stderr_has("92-test.sh: line 3: syntax error: the quote \" is never closed");
}

#[test]
fn values_need_not_be_utf_8() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let outcome = with_script(&scratch, b"x='\xff\xfe.'; export A=${x%.}", r#"sh -c 'printf %s "$A"'"#);
    assert_eq!(outcome.stdout_bytes, b"\xff\xfe");
}

#[test]
fn scripts_that_ask_which_shell_runs_them_hear_bash() {
    require!(Fixtures);
    let script = "[ -f /proc/$$/exe ] || export A=${BASH##*/} B=$(cat /proc/$$/comm)";
    with_script(&Scratch::new(), script, "sh -c 'show A B; cat /proc/$$/comm; :'").prints("A=<bash>\nB=<bash>\nsh\n");
}

#[test]
fn lmods_own_scripts_load_a_module() {
    require!(Program("/usr/share/lmod/lmod/libexec/lmod"));
    let scratch = Scratch::new();
    scratch.write("modules/probe.lua", "setenv('PROBE', 'a \"b\"'); prepend_path('PATH', '/probe/bin')");
    let script = ". /usr/share/lmod/lmod/init/profile; module use $PWD/modules; module load probe";
    scratch.write("root/.singularity.d/env/90-environment.sh", script);
    let line = r#"for name in bin lib lib64; do ln -s usr/$name root/$name; done
        gpurun -B /usr,/etc/alternatives root bash -c 'echo "$PROBE ${PATH%%:*}"; module unload probe; echo "<$PROBE>"'"#;
    scratch.bash(line).run().prints("a \"b\" /probe/bin\n<>\n");
}
