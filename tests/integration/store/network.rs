//! TLS, proxies and mirrors.

use super::registry::{FIXTURE_OUTPUT, Registry};
use super::server::{Ending, Reply, Server};
use crate::support::*;

/// An authority with the certificate `signed`, and `own` and `stranger`, which sign themselves.
const CERTIFICATES: &str = r#"
    new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj "/CN=$1" -keyout $1.key -out $1.pem "${@:2}"; }
    here=subjectAltName=IP:127.0.0.1
    new authority; new own -addext $here; new stranger -addext subjectAltName=DNS:stranger.example
    new signed -addext $here -addext basicConstraints=CA:FALSE -CA authority.pem -CAkey authority.key"#;

fn with_tls<'a>(s: &'a Scratch, name: &str) -> (Registry<'a>, String) {
    let (certificate, key) = (s.path(format!("{name}.pem")), s.path(format!("{name}.key")));
    let registry = Registry::start_with(s, &format!("tls: {{certificate: {certificate:?}, key: {key:?}}}"), "");
    let reference = format!("docker://{}/app:1", registry.address());
    (registry, reference)
}

fn prepared() -> Scratch {
    let s = Scratch::new();
    Registry::start(&s).push_fixture();
    s.bash(CERTIFICATES).run().succeeds();
    s
}

fn run<'a>(s: &'a Scratch, reference: &str) -> Job<'a> {
    s.gpurun(["run", "--disable-cache", reference])
}

#[test]
fn a_certificate_must_come_from_a_trusted_authority_and_name_the_host() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"), Program("openssl"));
    let s = prepared();
    for (presented, trusted, fault) in [
        ("signed", "authority", None),
        ("own", "own", None),
        ("signed", "own", Some("unknown authority")),
        ("own", "authority", Some("unknown authority")),
        ("own", "absent", Some("absent.pem, which cannot be read")),
        ("stranger", "stranger", Some("not valid for name")),
    ] {
        let (_registry, reference) = with_tls(&s, presented);
        let outcome = run(&s, &reference).env("SSL_CERT_FILE", format!("{trusted}.pem")).run();
        match fault {
            None => outcome.prints(FIXTURE_OUTPUT),
            Some(fault) => outcome.exits(255).stderr_has(fault),
        };
    }
    let (_registry, reference) = with_tls(&s, "signed");
    s.singularity(["run", &reference]).run().exits(255).stderr_has("set SSL_CERT_FILE");
    s.gpurun(["--no-https", &reference]).run().exits(255).stderr_has("unknown authority");
    s.gpurun(["--no-https", &reference]).env("SSL_CERT_FILE", "authority.pem").run().prints(FIXTURE_OUTPUT);
}

#[test]
fn the_systems_authorities_are_trusted_with_or_without_a_file_of_ones_own() {
    require!(
        Fixtures,
        Program("docker-registry"),
        Program("skopeo"),
        Root,
        Program("openssl"),
        Program("update-ca-certificates")
    );
    let s = prepared();
    let (_registry, reference) = with_tls(&s, "signed");
    let install = r#"mount --bind "$W/authority.pem" /etc/ssl/certs/ca-certificates.crt"#;
    run(&s, &reference).prelude(install).run().prints(FIXTURE_OUTPUT);
    run(&s, &reference).prelude(install).env("SSL_CERT_FILE", "own.pem").run().prints(FIXTURE_OUTPUT);
}

#[test]
fn each_scheme_has_its_proxy_and_no_proxy_makes_exceptions() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"), Program("openssl"));
    let s = prepared();
    let (plain, (secure, secure_reference)) = (Registry::start(&s), with_tls(&s, "signed"));
    let (plain_address, secure_address) = (plain.address().to_owned(), secure.address().to_owned());
    let plain_reference = format!("docker://{plain_address}/app:1");
    // Like a site's proxy, it wants a password and tunnels only to the port for TLS.
    let proxy = Server::start(move |request| match request.method.as_str() {
        _ if request.header("proxy-authorization") != Some("Basic bWU6cEBzcw==") => Reply::new(407, ""),
        "CONNECT" if request.target == secure_address => Reply::ending(Ending::Tunnel(secure_address.clone())),
        "GET" if request.target.starts_with(&format!("http://{plain_address}/v2/")) => request.forward(&plain_address),
        _ => Reply::new(403, ""),
    });
    let (good, bad) = (format!("http://me:p%40ss@{}", proxy.address), format!("me:s3cret@{}", proxy.address));
    let secure = || run(&s, &secure_reference).env("SSL_CERT_FILE", "authority.pem");
    let plain = || run(&s, &plain_reference).env("GPURUN_NO_HTTPS", "1");

    secure().env("http_proxy", &bad).run().prints(FIXTURE_OUTPUT);
    plain().env("HTTPS_PROXY", &bad).run().prints(FIXTURE_OUTPUT);
    secure().env("https_proxy", &bad).env("NO_PROXY", "other.example,127.0.0.0/8").run().prints(FIXTURE_OUTPUT);
    assert!(proxy.requests().is_empty());
    secure().env("HTTPS_PROXY", &good).run().prints(FIXTURE_OUTPUT);
    plain().env("http_proxy", &good).run().prints(FIXTURE_OUTPUT);
    let count = |method| proxy.requests().iter().filter(|request| request.method == method).count();
    assert!(count("CONNECT") > 0 && count("GET") == 5);
    secure().env("https_proxy", &bad).run().exits(255).stderr_has("the proxy in https_proxy").stderr_lacks("s3cret");
    plain().env("all_proxy", &bad).run().exits(255).stderr_has("407").stderr_lacks("s3cret");
}

#[test]
fn docker_hubs_short_names_are_served_by_a_sites_mirror() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    registry.push(&format!("oci:{}:full", fixture("oci").display()), "hub/library/app:latest");
    let mirror = Server::before(registry.address(), |_, reply| reply);
    // With `mirrors-only`, Docker Hub itself is never asked.
    let site = format!("[registry]\nmirrors-only = true\nmirrors.\"docker.io\" = \"http://{}/hub\"\n", mirror.address);
    s.write(s.site_config().join("config.toml"), site);
    let job = s.gpurun(["docker://app"]).env("DOCKER_USERNAME", "me").env("DOCKER_PASSWORD", "for the registry");
    job.run().prints(FIXTURE_OUTPUT);
    s.gpurun(["docker://absent"]).run().exits(255).stderr_has(format!("{} answers 404", mirror.address));
    assert_eq!(mirror.requests()[0].target, "/v2/hub/library/app/manifests/latest");
}

#[test]
fn failing_mirrors_are_passed_over_and_never_see_the_registrys_credentials() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let registry = Registry::start(&s);
    let (reference, address) = (registry.push_fixture(), registry.address());
    let asking = Server::start(|_| Reply::new(401, "").with("www-authenticate", "Basic realm=r"));
    let lacking = Server::before(address, |_, reply| if reply.is_large() { Reply::new(404, "") } else { reply });
    let (first, second) = (&asking.address, &lacking.address);
    let site = format!(
        "[registry]\ninsecure = [{address:?}, {second:?}]\n[registry.mirrors]\n{address:?} = [\"http://{first}\", {second:?}]"
    );
    s.write(s.site_config().join("config.toml"), site);
    let job = s.gpurun([&reference]).env("APPTAINER_DOCKER_USERNAME", "me").env("APPTAINER_DOCKER_PASSWORD", "secret");
    job.run().prints(FIXTURE_OUTPUT).stderr_has("a mirror failed");
    assert_eq!(Vec::from_iter(asking.requests().iter().map(|request| request.header("authorization"))), [None]);
    assert!(lacking.requests().len() >= 3);
}

fn registries_conf(s: &Scratch, name: &str, text: String) {
    s.write(s.home().join(".config/containers").join(name), text);
}

#[test]
fn registries_conf_leads_where_it_leads_skopeo() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"), Program("openssl"));
    let s = prepared();
    let (plain, (secure, _)) = (Registry::start(&s), with_tls(&s, "own"));
    plain.push(&format!("oci:{}:cmd", fixture("oci").display()), "moved/app:1");
    let ((_socket, origin), plain, secure) = (super::server::closed_port(), plain.address(), secure.address());
    let table = |rest: String| format!("[[registry]]\nprefix = '{origin}/team'\n{rest}\n");
    let mirror = |rest: &str| table(format!("location = '{origin}/team'\n[[registry.mirror]]\n{rest}"));
    let cases = [
        ("registries.conf", mirror(&format!("location = '{plain}'\ninsecure = true")), Some(FIXTURE_OUTPUT)),
        ("registries.conf", mirror(&format!("location = '{secure}'\ninsecure = true")), Some(FIXTURE_OUTPUT)),
        ("registries.conf", mirror(&format!("location = '{secure}'")), None),
        ("registries.conf", mirror(&format!("location = '{plain}'")), None),
        (
            "registries.conf.d/1.conf",
            table(format!("location = '{plain}/moved'\ninsecure = true")),
            Some("[default]\n"),
        ),
        ("registries.conf.d/2.conf.off", table(format!("location = '{origin}'")), Some("[default]\n")),
        (
            "registries.conf.d/2.conf",
            mirror(&format!("location = '{plain}'\ninsecure = true\npull-from-mirror = 'digest-only'")),
            None,
        ),
    ];
    let reference = format!("docker://{origin}/team/app:1");
    for (file, text, expected) in cases {
        registries_conf(&s, file, text);
        run(&s, &reference).run().stdout_is(expected.unwrap_or_default()).exits(expected.map_or(255, |_| 0));
        s.command("skopeo").args(["inspect", "--raw", &reference]).run().exits(expected.map_or(1, |_| 0));
    }
    registries_conf(&s, "registries.conf", format!("[[registry]]\nlocation = '{plain}'\nblocked = true"));
    let blocked = || s.gpurun(["--no-https", &format!("docker://{plain}/app:1")]);
    blocked().run().exits(255).stderr_has("registries.conf blocks it");
    blocked().env("CONTAINERS_REGISTRIES_CONF", "/dev/null").run().prints(FIXTURE_OUTPUT);
}

#[test]
fn the_hosts_in_registries_conf_get_their_own_credentials_and_never_the_registrys() {
    let s = Scratch::new();
    let asking = || Server::start(|_| Reply::new(401, "").with("www-authenticate", "Basic realm=r"));
    let (known, stranger, moved) = (asking(), asking(), asking());
    let mirrors = [&known, &stranger].map(|it| format!("{{location = '{}/copy'}}", it.address)).join(", ");
    let text = format!("[[registry]]\nprefix = '127.0.0.1:1'\nlocation = '{}'\nmirror = [{mirrors}]", moved.address);
    registries_conf(&s, "registries.conf", text);
    let auths = serde_json::json!({"auths": {
        "127.0.0.1:1": {"auth": "YTpi"},
        format!("{}/copy", known.address): {"auth": "Yzpk"},
        format!("{}/other", stranger.address): {"auth": "ZTpm"},
    }});
    s.write(s.user_config().join("auth.json"), auths.to_string());
    let job = s.gpurun(["--no-https", "docker://127.0.0.1:1/app"]);
    job.env("DOCKER_USERNAME", "me").env("DOCKER_PASSWORD", "secret").run().exits(255);
    let sent =
        |server: Server| Vec::from_iter(server.requests().into_iter().map(|mut it| it.headers.remove("authorization")));
    assert_eq!([known, stranger, moved].map(sent), [vec![None, Some("Basic Yzpk".into())], vec![None], vec![None]]);
}

#[test]
fn a_silent_mirror_does_not_use_up_the_time_in_which_a_launch_asks() {
    require!(Fixtures, Program("docker-registry"), Program("skopeo"));
    let s = Scratch::new();
    let (registry, mirror) = (Registry::start(&s), Server::start(|_| Reply::ending(Ending::Silent)));
    let reference = super::jobs::push(&s, &registry, "one");
    s.gpurun(["--no-https", &reference]).run().prints("one\n");
    s.write(
        s.site_config().join("config.toml"),
        format!("[registry.mirrors]\n{:?} = {:?}", registry.address(), mirror.address),
    );
    s.gpurun(["--no-https", &reference])
        .run()
        .prints("one\n")
        .stderr_has("a mirror failed")
        .stderr_lacks("cached copy");
}
