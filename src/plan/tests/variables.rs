//! Who beats whom among the host, the image, the node and the user.

use super::*;
use crate::host::group::Group;
use crate::host::hooks::expanded::Expanded;

/// What the command gets for `name`, if the image's scripts leave `image` and pass the host's and the user's on.
fn value(plan: &Plan, image: &str, name: &str) -> Option<String> {
    let environment = &plan.environment;
    let mut variables = environment.inherited.clone();
    variables.extend(
        image.split_whitespace().filter_map(|it| it.split_once('=')).map(|(name, value)| (name.into(), value.into())),
    );
    variables.extend(environment.request.overrides.iter().map(|(name, given)| (name.clone(), given.value.clone())));
    environment.finish(&mut variables);
    if let Some(packages) = &environment.user_packages {
        packages.redirect(&mut variables);
    }
    variables.remove(name.as_bytes()).map(|value| String::from_utf8(value).unwrap())
}

#[test]
fn the_host_gives_all_but_its_own_paths_and_secrets() {
    let node = node("A=1 TERM=t HTTP_PROXY=p PATH=/p HOME=/h LD_LIBRARY_PATH=/l DOCKER_PASSWORD=s GPURUN_BIND=b");
    let cases = [
        ("", "A", Some("1")),
        ("--cleanenv", "A", None),
        ("--cleanenv", "TERM", Some("t")),
        ("--cleanenv", "HTTP_PROXY", Some("p")),
        ("--cleanenv", "LANG", Some("C")),
        ("--bind=/data,/work:/w", "APPTAINER_BIND", Some("/data,/w")),
    ];
    let never = ["PATH", "HOME", "LD_LIBRARY_PATH", "DOCKER_PASSWORD", "GPURUN_BIND"].map(|name| ("", name, None));
    for (words, name, expected) in cases.into_iter().chain(never) {
        assert_eq!(value(&plan(words, &node), "", name).as_deref(), expected, "{name} with {words}");
    }
}

#[test]
fn a_hooks_default_loses_to_all_and_its_pin_only_to_the_user() {
    let hook = Expanded {
        variables: vec![("DEFAULT".into(), "hook".into())],
        pin: vec![("PINNED".into(), "hook".into())],
        keep: vec!["KEPT_*".into()],
        path: vec!["/tools".into()],
        ..Expanded::default()
    };
    let cases = [
        // The host, the image, the flags, then the variable and its value.
        ("", "", "", "DEFAULT", "hook"),
        ("DEFAULT=host", "", "", "DEFAULT", "host"),
        ("DEFAULT=host", "", "--cleanenv", "DEFAULT", "hook"),
        ("", "DEFAULT=image", "", "DEFAULT", "image"),
        ("", "", "--env=DEFAULT=user", "DEFAULT", "user"),
        ("", "PINNED=image", "--cleanenv", "PINNED", "hook"),
        ("", "PINNED=image", "--env=PINNED=user", "PINNED", "user"),
        ("KEPT_A=host", "", "--cleanenv", "KEPT_A", "host"),
        ("", "PATH=/bin", "", "PATH", "/bin:/tools"),
        ("", "PATH=/tools:/bin", "", "PATH", "/tools:/bin"),
    ];
    for (host, image, words, name, expected) in cases {
        let plan = plan(words, &Node { hooks: vec![Ok(hook.clone())], ..node(host) });
        assert_eq!(value(&plan, image, name).as_deref(), Some(expected), "{host}, {image}, {words}");
    }
}

#[test]
fn the_hosts_libraries_come_first_unless_the_user_empties_the_path() {
    let library = Library { path: "/data/liba.so".into(), names: vec!["liba.so".into()], linking: Default::default() };
    let node = Node { libraries: vec![library], ..node("") };
    let cases = [
        ("LD_LIBRARY_PATH=/a::/.singularity.d/libs", "", "/.singularity.d/libs:/a"),
        ("", "--env=LD_LIBRARY_PATH=/u", "/.singularity.d/libs:/u"),
        ("LD_LIBRARY_PATH=/a", "--env=LD_LIBRARY_PATH=", ""),
    ];
    for (image, words, expected) in cases {
        assert_eq!(value(&plan(words, &node), image, "LD_LIBRARY_PATH").as_deref(), Some(expected), "{image}, {words}");
    }
}

#[test]
fn python_gets_a_folder_for_the_image_wherever_it_would_read_the_hosts() {
    let own = Some("/home/me/.local/share/gpurun/python/image-1");
    let cases = [
        // The host, the image, the flags, then PYTHONUSERBASE.
        ("", "", "", own),
        ("", "", "--cleanenv", own),
        ("PYTHONUSERBASE=", "", "", own),
        ("PYTHONUSERBASE=/home/me/.local/cluster", "", "", own),
        ("", "PYTHONUSERBASE=/home/me/.local/", "", own),
        ("", "", "--contain --workdir=/work", own),
        ("", "", "--no-home --bind=/data:/home", own),
        ("", "", "--home=/data:/h", Some("/h/.local/share/gpurun/python/image-1")),
        ("", "", "--fakeroot", Some("/root/.local/share/gpurun/python/image-1")),
        ("PYTHONUSERBASE=/project/p", "", "", Some("/project/p")),
        ("", "PYTHONUSERBASE=/opt/p", "", Some("/opt/p")),
        ("", "", "--env=PYTHONUSERBASE=/home/me/.local", Some("/home/me/.local")),
        ("", "", "--bind=/data:/home/me/.local", None),
        ("", "", "--contain", None),
        ("", "", "--no-home", None),
        ("", "", "--fakeroot --no-mount=home,cwd", None),
    ];
    for (host, image, words, expected) in cases {
        let plan = plan(words, &node(host));
        assert_eq!(value(&plan, image, "PYTHONUSERBASE").as_deref(), expected, "{host}, {image}, {words}");
    }
    let request = request(Persona::Singularity, "");
    let plan = plan_request(&request, &[], &node(""), None, &Decision::default()).unwrap();
    assert_eq!(value(&plan, "", "PYTHONUSERBASE"), None);
}

#[test]
fn the_hosts_pythonpath_does_not_lead_back_there() {
    let path = "/a:/home/me/.local/lib/python3.9/site-packages:lib";
    let node = node(&format!("PYTHONPATH={path}"));
    let cases = [("", "/a:lib"), (&format!("--env=PYTHONPATH={path}"), path), ("--env=PYTHONUSERBASE=", path)];
    for (words, expected) in cases {
        assert_eq!(value(&plan(words, &node), "", "PYTHONPATH").as_deref(), Some(expected), "{words}");
    }
}

#[test]
fn a_rank_that_cannot_read_its_peers_memory_is_told_not_to_try() {
    let cases = [
        // Whether it has peers and may mount, the flags, then whether it meets them and UCX_TLS.
        (false, false, "--pid --no-sharens", false, None),
        (true, false, "", true, None),
        (true, false, "--no-sharens", false, Some("^cma")),
        (true, false, "--pid", true, Some("^cma")),
        (true, true, "--no-sharens", false, None),
        (true, true, "--no-sharens --fakeroot", false, Some("^cma")),
        (true, false, "--no-sharens --env=UCX_TLS=rc", false, Some("rc")),
    ];
    for (has_peers, may_mount, words, meets, expected) in cases {
        let group = has_peers.then_some(Group { key: 1, rank: 1, size: Some(2) });
        let plan = plan(words, &Node { group, may_mount, ..node("") });
        assert_eq!((plan.ranks.meets, value(&plan, "", "UCX_TLS").as_deref()), (meets, expected), "{words}");
        assert_eq!(plan.explain().contains("UCX_TLS"), expected.is_some(), "{words}");
    }
}
