//! How the site's `apptainer.conf`, the configuration's options and the flags add up. A `|` ends each configured origin.

use super::mounts::{folders, listed};
use super::*;
use crate::request::capabilities::ALL;
use crate::request::overrides::Expansion;

fn plan_under(conf: &str, words: &str) -> Result<Plan> {
    plan_request(&try_request(Persona::Gpurun, words, conf)?, &[], &node(""), None, &Decision::default())
}

#[test]
fn mounts_add_up_and_the_stronger_origin_has_its_targets() {
    let cases = [
        ("--no-mount=tmp | --no-mount=cwd |", "/home/me"),
        ("--no-mount=tmp | --no-mount=cwd", "/home/me"),
        ("--scratch=/a,/b | --no-mount=tmp,cwd --scratch=/b", "/home/me /b=memory /a=memory"),
        ("--bind=/data:/a,/data:/b | --bind=/work:/a |", "/tmp /var/tmp /home/me /project /a=/work /b=/data"),
        ("--bind=/data:/a | --mount=src=/work,dst=/a", "/tmp /var/tmp /home/me /project /a=/work"),
        ("--no-home | --home=/data:/h", "/tmp /var/tmp /h=/data /project"),
        ("--no-mount=home,tmp | --home=/data:/h", "/h=/data /project"),
        ("--home=/data:/home/me | --no-home", "/tmp /var/tmp /home/me=throwaway /project"),
        ("--containall | --contain=false", "/tmp /var/tmp /home/me /project"),
        ("--contain --bind=/data | --no-defaults", "/tmp /var/tmp /home/me /project"),
        ("--bind=/data/${NEVER_SET:-sub}:/a,/gone/${NEVER_SET} |", "/tmp /var/tmp /home/me /project /a=/data/sub"),
    ];
    for (words, expected) in cases {
        let plan = plan(words, &node(""));
        assert_eq!((folders(&plan).as_str(), notices(&plan).as_str()), (expected, ""), "{words}");
    }
}

#[test]
fn overlays_add_up_with_the_stronger_on_top() {
    let request = request(Persona::Gpurun, "--overlay=a:ro,b:ro | --overlay=c:ro | --overlay=a");
    let overlays = request.layers.overlays.iter().map(|it| (it.path.to_str().unwrap(), it.is_read_only));
    assert_eq!(overlays.collect::<Vec<_>>(), [("b", true), ("c", true), ("a", false)]);
}

#[test]
fn the_stronger_origin_decides_about_each_hook() {
    let cases = [
        ("--hook=a | --hook=b --no-hook=c", "a b", "c"),
        ("--no-hook=a,b | --hook=a", "a", "b"),
        ("--hook=a,b | --no-hook=a |", "b", "a"),
        ("--hook=a | --no-hook=all --hook=b", "b", "all"),
    ];
    for (words, enabled, disabled) in cases {
        let gpu = request(Persona::Gpurun, words).gpu;
        assert_eq!([gpu.hooks.join(" "), gpu.disabled_hooks.join(" ")], [enabled, disabled], "{words}");
    }
}

#[test]
fn the_stronger_origin_decides_about_each_capability() {
    let (chown, kill) = (1 << 0, 1 << 5);
    let cases = [
        ("", 0),
        ("--fakeroot", ALL),
        ("--fakeroot --drop-caps=CAP_CHOWN | --drop-caps=kill", ALL & !chown & !kill),
        ("--fakeroot --drop-caps=all", 0),
        ("--fakeroot --no-privs", 0),
        ("--no-privs | --fakeroot --no-privs=false", ALL),
        ("--fakeroot --no-privs --add-caps=kill", kill),
        ("--add-caps=chown,kill --drop-caps=kill", chown),
        ("--drop-caps=all | --fakeroot --add-caps=kill", kill),
    ];
    for (words, expected) in cases {
        assert_eq!(request(Persona::Gpurun, words).isolation.kept_capabilities(), expected, "{words}");
    }
    assert!(try_request(Persona::Gpurun, "--drop-caps=net_rw", "").is_err());
}

#[test]
fn the_name_and_the_flags_choose_how_values_are_expanded() {
    let cases = [
        ("", [Expansion::OwnName, Expansion::Shell]),
        ("--eval", [Expansion::Shell; 2]),
        ("--no-eval", [Expansion::None; 2]),
        ("--compat", [Expansion::None; 2]),
        ("--eval | --compat", [Expansion::None; 2]),
        ("--no-eval | --eval", [Expansion::Shell; 2]),
        ("--eval --no-eval", [Expansion::None; 2]),
        ("--compat | --no-eval=false", [Expansion::OwnName, Expansion::Shell]),
    ];
    for (words, expected) in cases {
        let found = [Persona::Gpurun, Persona::Singularity].map(|it| request(it, words).environment.expansion);
        assert_eq!(found, expected, "{words}");
    }
}

#[test]
fn no_pid_and_userns_are_followed() {
    let has_pid = |persona, words| request(persona, words).isolation.pid;
    assert!(!has_pid(Persona::Gpurun, "--containall --no-pid") && !has_pid(Persona::Gpurun, "--pid | --no-pid"));
    assert!(has_pid(Persona::Gpurun, "--no-pid | --pid") && has_pid(Persona::Singularity, "--containall --no-pid"));
    let root = Node { may_mount: true, ..node("") };
    assert_eq!(["", "--userns"].map(|words| plan(words, &root).has_user_namespace), [false, true]);
}

#[test]
fn apptainer_conf_chooses_the_folders() {
    let cases = [
        ("mount home = yes\nmount home = no", "", "/tmp /var/tmp /home/me /project"),
        ("mount home = no", "", "/tmp /var/tmp /home/me=throwaway /project"),
        ("mount home = no", "--home=/data:/h", "/tmp /var/tmp /h=/data /project"),
        ("mount home = no", "--no-defaults", "/tmp /var/tmp /home/me /project"),
        ("# A site's\r\n\tMount  tmp=No # since 2020\r\n", "--no-mount=cwd", "/home/me"),
        ("user bind control = no", "--bind=/data --scratch=/s", "/tmp /var/tmp /home/me"),
        ("user bind control = no", "--contain --workdir=/work", "/tmp=memory /var/tmp=memory /home/me=memory"),
    ];
    for (conf, words, expected) in cases {
        assert_eq!(folders(&plan_under(conf, words).unwrap()), expected, "{conf} {words}");
    }
    let system =
        |conf| listed(&plan_under(conf, "").unwrap(), |it| it.parent() == Some("/".as_ref()) || it.starts_with("/etc"));
    let conf = "mount proc = no\nmount sys = no\nmount dev = minimal\nconfig passwd = no";
    assert_eq!(system(conf), "/dev=memory /etc/hosts /tmp /etc/group=generated /project");
}

#[test]
fn apptainer_conf_forbids_and_demands_flags() {
    let under = |conf, words| try_request(Persona::Singularity, words, conf);
    let conf = "allow pid ns = no\nallow ipc ns = no\nallow uts ns = no";
    let isolation = under(conf, "--containall --hostname=a").unwrap().isolation;
    assert!(!isolation.pid && !isolation.ipc && !isolation.uts && isolation.hostname.is_none());
    let conf = "always use nv = yes\nalways use rocm = yes";
    let gpus = |words| under(conf, words).map(|request| (request.gpu.nvidia, request.gpu.rocm)).unwrap();
    assert_eq!(["", "--no-nv", "--no-rocm |"].map(gpus), [(true, true), (false, true), (true, false)]);
    for (conf, words, cause) in [
        ("user bind control = no", "--home=/data", "--home is not allowed: a.conf has `user bind control = no`"),
        ("enable overlay = no", "--compat", "--writable-tmpfs is not allowed"),
        ("\nmount home = never", "", "a.conf: line 2: `mount home` takes yes or no"),
        ("m\0o\0", "", "line 1 holds a NUL byte"),
    ] {
        let error = Message::from(under(conf, words).unwrap_err()).text;
        assert!(error.contains(cause), "{conf}: {error}");
    }
}
