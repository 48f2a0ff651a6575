//! The TOML file of a cluster's node types.
//!
//! Keys are read in any letter case and a driver may be a bare number, so the file is walked by hand, not by serde.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::targets::{self, NodeType};
use crate::cuda::rules::{DriverVersion, Gpu, Target};
use crate::format::fatbin::Version;
use crate::format::text;
use crate::image::architecture;
use crate::report::{Message, message};

const VERSION: &str = "1";
const MAX_MEBIBYTES: u64 = 1;
const TARGET_LIMIT: usize = 4096;
/// The first is the documented one.
const LIST_NAMES: &[&str] = &["target", "targets", "node", "nodes"];
const KEYS: &[&str] = &["name", "driver", "gpu", "compute-capability", "architecture", "partition", "constraint"];
const EXAMPLE: &str = "each node type is a [[target]] with a name, a driver and a gpu";

/// A place in the text, and what is wrong there.
type Mistake = (Range<usize>, Message);
type Value<'a> = Spanned<DeValue<'a>>;

pub fn read(path: &Path) -> Result<Vec<NodeType>> {
    let text = text::read_at_most(path, MAX_MEBIBYTES)?;
    let place = |span: Range<usize>| message!("{}: line {}", path.display(), text::line_at(&text, span.start));
    parse(&text).map_err(|(span, cause)| place(span).because(cause).into())
}

fn parse(text: &str) -> Result<Vec<NodeType>, Mistake> {
    let document = DeTable::parse(text).map_err(|error| {
        let hint = "the file is TOML; put text in quotes, as in driver = \"550.54.15\"";
        (error.span().unwrap_or_default(), Message::from(error.message().trim_end()).hint(hint))
    })?;
    let mut tables = Vec::new();
    for (key, value) in document.get_ref() {
        match (key.get_ref().to_ascii_lowercase().as_str(), value.get_ref()) {
            ("version", _) if scalar(text, value)? == VERSION => {}
            ("version", _) => {
                return Err((
                    value.span(),
                    message!("this gpurun reads version {VERSION} of the format").hint("upgrade gpurun"),
                ));
            }
            (name, DeValue::Array(items)) if LIST_NAMES.contains(&name) => tables.extend(items.iter()),
            (name, _) if LIST_NAMES.contains(&name) => {
                return Err((key.span(), message!("{name} must be a list, written [[{name}]]").hint(EXAMPLE)));
            }
            (name, _) => return Err((key.span(), message!("unknown key '{name}'").hint(EXAMPLE))),
        }
    }
    tables.sort_by_key(|table| table.span().start);
    let mut nodes = Vec::new();
    for table in tables {
        nodes.extend(entry(text, table)?);
        if nodes.len() > TARGET_LIMIT {
            return Err((table.span(), message!("there are more than {TARGET_LIMIT} targets")));
        }
    }
    if nodes.is_empty() { Err((0..0, message!("there is no target").hint(EXAMPLE))) } else { Ok(nodes) }
}

/// One node type for each GPU that the entry lists.
fn entry(text: &str, table: &Value) -> Result<Vec<NodeType>, Mistake> {
    let DeValue::Table(pairs) = table.get_ref() else {
        return Err((table.span(), message!("a target must be a table").hint(EXAMPLE)));
    };
    let mut values: Vec<(&str, &Value)> = Vec::new();
    for (key, value) in pairs {
        let name = key.get_ref().to_ascii_lowercase().replace('_', "-");
        let Some(known) = KEYS.iter().find(|known| **known == name) else {
            return Err((
                key.span(),
                message!("unknown key '{}'", key.get_ref()).hint(format!("the keys are {}", KEYS.join(", "))),
            ));
        };
        if values.iter().any(|(seen, _)| seen == known) {
            return Err((key.span(), message!("{known} is given twice")));
        }
        values.push((known, value));
    }
    let get = |key: &str| values.iter().find(|(name, _)| *name == key).map(|&(_, value)| value);
    let require =
        |key: &str| get(key).ok_or_else(|| (table.span(), message!("this target has no {key}").hint(EXAMPLE)));
    let optional = |key: &str| get(key).map(|value| scalar(text, value)).transpose();

    let driver = || -> Result<DriverVersion, Mistake> {
        let driver = require("driver")?;
        scalar(text, driver)?.parse().map_err(|cause| (driver.span(), cause))
    };
    let architecture = get("architecture").map(|value| {
        let unknown = || (value.span(), message!("this is no architecture").hint("write x86_64 or aarch64"));
        architecture::named(&scalar(text, value)?).ok_or_else(unknown)
    });
    let architecture = architecture.transpose()?;
    let capability = get("compute-capability").map(|value| {
        let capability = Gpu::named(&scalar(text, value)?).ok().and_then(|gpu| gpu.capability);
        capability.ok_or_else(|| (value.span(), message!("this is no compute capability").hint("write it as in 8.6")))
    });
    let capability = capability.transpose()?;
    let gpus = require("gpu")?;
    let gpus: Vec<&Value> = match gpus.get_ref() {
        DeValue::Array(items) if !items.is_empty() => items.iter().collect(),
        _ => vec![gpus],
    };
    let (name, partition, constraint) = (optional("name")?, optional("partition")?, optional("constraint")?);
    let node = NodeType { name, partition, constraint, ..NodeType::default() };
    let with_gpu = |value: &Value| {
        let gpu = gpu(&scalar(text, value)?, capability).map_err(|cause| (value.span(), cause))?;
        // AMD's drivers have other numbers, and play no part.
        let driver = if gpu.is_amd() { None } else { Some(driver()?) };
        Ok(NodeType { target: Target { driver, gpu: Some(gpu), architecture }, ..node.clone() })
    };
    gpus.into_iter().take(TARGET_LIMIT + 1).map(with_gpu).collect()
}

/// A given capability stands in for a name that our tables lack.
fn gpu(name: &str, capability: Option<Version>) -> Result<Gpu, Message> {
    match capability {
        Some(capability) => Ok(Gpu::named(name).unwrap_or_else(|_| Gpu::with_capability(name, capability))),
        None => targets::gpu(name),
    }
}

/// A string, or a number as it was written: as a float, driver 418.40 would lose its zero.
fn scalar(text: &str, value: &Value) -> Result<String, Mistake> {
    match value.get_ref() {
        DeValue::String(string) if string.trim().is_empty() => Err((value.span(), "this value is empty".into())),
        DeValue::String(string) => Ok(string.trim().to_owned()),
        DeValue::Integer(_) | DeValue::Float(_) => Ok(text.get(value.span()).unwrap_or_default().to_owned()),
        other => Err((value.span(), message!("expected text in quotes, found {}", other.type_str()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_in_any_case_numbers_and_lists_are_read() {
        let nodes = parse("Version = 1\n[[Target]]\nNAME = 'old'\nDriver = 418.40\nGPU = ['V100', 7.5]\n").unwrap();
        let summary = |node: &NodeType| {
            let Target { driver, gpu, .. } = node.target.clone();
            format!("{} {} {}", node.name.as_ref().unwrap(), driver.unwrap(), gpu.unwrap().capability.unwrap())
        };
        assert_eq!(nodes.iter().map(summary).collect::<Vec<_>>(), ["old 418.40 7.0", "old 418.40 7.5"]);
    }

    #[test]
    fn a_capability_stands_in_for_an_unknown_name() {
        let nodes = parse("[[target]]\ndriver = '700'\ngpu = 'Z900'\ncompute_capability = '14.0'").unwrap();
        assert_eq!(nodes[0].target.gpu.as_ref().unwrap().capability, Some(Version::new(14, 0)));
    }

    #[test]
    fn a_mistake_gets_its_line_and_cause() {
        let good = "[[target]]\ndriver = '550'\ngpu = 'a100'\n";
        let cases = [
            ("[[target]]\ngpu = 'a100'\n", 4, "has no driver"),
            ("[[target]]\ndriver = 550.54.15\n", 5, "put text in quotes"),
            ("[[target]]\ndriver = '12.4'\ngpu = 'a100'\n", 5, "looks like a CUDA version"),
            ("[[target]]\ndriver = '550'\ngpu = 'RTX 6000'\n", 6, "ambiguous"),
            ("[[target]]\ndriver = '550'\ngpu = []\n", 6, "found array"),
            ("partiton = 'gpu'\n", 4, "unknown key 'partiton'"),
            ("name = ''\n", 4, "empty"),
            ("[cluster]\n", 4, "unknown key 'cluster'"),
        ];
        for (rest, line, cause) in cases {
            let text = format!("{good}{rest}");
            let (span, found) = parse(&text).unwrap_err();
            let found = crate::report::render(crate::report::Level::Error, found);
            assert_eq!(text[..span.start].matches('\n').count() + 1, line, "{rest}");
            assert!(found.contains(cause), "{rest}: {found}");
        }
        assert!(parse("version = 2").unwrap_err().1.text.contains("version 1"));
        assert!(parse("# nothing").unwrap_err().1.text.contains("no target"));
    }
}
