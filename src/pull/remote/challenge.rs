//! A registry's `WWW-Authenticate` header.

use std::collections::HashMap;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Challenge {
    Basic,
    /// Asks for a token from the service at `realm`.
    Bearer {
        realm: String,
        service: Option<String>,
    },
}

impl Challenge {
    /// Prefers a token, which keeps the password away from all but the token service.
    pub fn choose<'a>(headers: impl Iterator<Item = &'a str>) -> Option<Challenge> {
        let offered: Vec<_> = headers.flat_map(schemes).collect();
        let bearer = offered.iter().filter(|(scheme, _)| scheme == "bearer").find_map(|(_, parameters)| {
            Some(Challenge::Bearer {
                realm: parameters.get("realm")?.clone(),
                service: parameters.get("service").cloned(),
            })
        });
        bearer.or_else(|| offered.iter().any(|(scheme, _)| scheme == "basic").then_some(Challenge::Basic))
    }
}

/// A word without `=` starts a scheme, and `name=value` or `name="value"` is a parameter of the latest one.
fn schemes(header: &str) -> Vec<(String, HashMap<String, String>)> {
    let mut found: Vec<(String, HashMap<_, _>)> = Vec::new();
    for word in words(header) {
        match (word.split_once('='), found.last_mut()) {
            (Some((name, value)), Some((_, parameters))) => drop(parameters.insert(name.to_lowercase(), value.into())),
            _ => found.push((word.to_lowercase(), HashMap::new())),
        }
    }
    found
}

fn words(header: &str) -> Vec<String> {
    let (mut words, mut word, mut is_quoted) = (Vec::new(), String::new(), false);
    let mut characters = header.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => is_quoted = !is_quoted,
            '\\' if is_quoted => word.extend(characters.next()),
            ' ' | ',' if !is_quoted => words.push(std::mem::take(&mut word)),
            _ => word.push(character),
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_preferred_and_quoted_commas_are_kept() {
        let bearer = |realm: &str, service: Option<&str>| {
            Some(Challenge::Bearer { realm: realm.into(), service: service.map(Into::into) })
        };
        let cases = [
            (
                r#"Bearer realm="https://a/t?x=1",service="a, \"b\"",scope="r:x:pull,push""#,
                bearer("https://a/t?x=1", Some("a, \"b\"")),
            ),
            (r#"Basic realm="r", bearer Realm=https://a/t"#, bearer("https://a/t", None)),
            (r#"BASIC realm="Bearer realm=x""#, Some(Challenge::Basic)),
            ("Negotiate", None),
            ("Bearer", None),
        ];
        for (header, expected) in cases {
            assert_eq!(Challenge::choose([header].into_iter()), expected, "{header}");
        }
    }
}
