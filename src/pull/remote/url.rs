//! The little that is done with URLs.

use std::net::IpAddr;

use anyhow::{Result, anyhow};
use ureq::http::Uri;

/// The text is left out of the error: it may hold a password or a signature.
pub fn parse(text: &str) -> Result<Uri> {
    let without_fragment = text.split('#').next().unwrap_or_default();
    let url = escape(without_fragment, |byte| byte.is_ascii_graphic()).parse::<Uri>().ok();
    url.filter(|url| matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some_and(|it| !it.is_empty()))
        .ok_or_else(|| anyhow!("it is not a valid http:// or https:// address"))
}

/// Where a `Location` header leads from `base`.
pub fn join(base: &Uri, location: &str) -> Result<Uri> {
    let scheme = base.scheme_str().unwrap_or("https");
    let origin = format!("{scheme}://{}", base.authority().map_or("", |authority| authority.as_str()));
    let has_scheme = location.split_once("://").is_some_and(|(first, _)| !first.contains(['/', '?']));
    parse(&match location {
        _ if has_scheme => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{origin}{location}"),
        _ if location.starts_with('?') => format!("{origin}{}{location}", base.path()),
        _ => {
            let (mut folder, mut rest) = (parent(base.path()), location.trim_start_matches("./"));
            while let Some(below) = rest.strip_prefix("../") {
                (folder, rest) = (parent(folder), below);
            }
            format!("{origin}{folder}/{rest}")
        }
    })
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').unwrap_or_default().0
}

/// The host and port, without credentials.
pub fn authority(url: &Uri) -> &str {
    url.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
}

/// For messages: without credentials, and without the query, which may hold a signature.
pub fn shown(url: &Uri) -> String {
    format!("{}://{}{}", url.scheme_str().unwrap_or_default(), authority(url), url.path())
}

pub fn is_plain(url: &Uri) -> bool {
    url.scheme_str() == Some("http")
}

pub fn is_same_origin(one: &Uri, other: &Uri) -> bool {
    let origin = |url: &Uri| {
        let port = url.port_u16().unwrap_or(if is_plain(url) { 80 } else { 443 });
        (is_plain(url), url.host().map(str::to_ascii_lowercase), port)
    };
    origin(one) == origin(other)
}

pub fn is_loopback(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// A query, or the body of a form.
pub fn form(fields: &[(&str, &str)]) -> String {
    let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    fields.iter().map(|(name, value)| format!("{name}={}", escape(value, is_safe))).collect::<Vec<_>>().join("&")
}

pub fn unescape(text: &str) -> Vec<u8> {
    let mut parts = text.split('%');
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        match part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([byte].iter().chain(&part.as_bytes()[2..])),
            None => bytes.extend(b"%".iter().chain(part.as_bytes())),
        }
    }
    bytes
}

fn escape(text: &str, is_safe: impl Fn(u8) -> bool) -> String {
    text.bytes().map(|byte| if is_safe(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_taken_relative_to_the_request() {
        let base = parse("https://a.example:5000/v2/x/blob?old").unwrap();
        let cases = [
            ("http://b.example/y?z=1", "http://b.example/y?z=1"),
            ("//b.example/y", "https://b.example/y"),
            ("/y?next=http://c", "https://a.example:5000/y?next=http://c"),
            ("y z", "https://a.example:5000/v2/x/y%20z"),
            ("./../y", "https://a.example:5000/v2/y"),
            ("?new", "https://a.example:5000/v2/x/blob?new"),
        ];
        for (location, expected) in cases {
            assert_eq!(join(&base, location).unwrap().to_string(), expected);
        }
        assert!(join(&base, "file:///etc/passwd").is_err());
    }

    #[test]
    fn an_origin_is_a_scheme_a_host_and_a_port() {
        let same = |other| is_same_origin(&parse("https://a.example/x").unwrap(), &parse(other).unwrap());
        assert!(same("https://A.example:443/y"));
        assert!(!same("http://a.example/x") && !same("https://a.example:5000/x") && !same("https://b.a.example/x"));
    }
}
