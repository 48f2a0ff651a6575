//! The `sbatch` options that select the node types which work, and none that do not.

use super::super::targets::NodeType;
use super::Report;

/// The last lines of the text report. There are none unless a target says how to ask for it.
pub fn selection(report: &Report) -> Vec<String> {
    let nodes = |works: bool| -> Vec<&NodeType> {
        let passes = |it: &&super::Outcome| it.judgement.verdict.runs() && !report.counts_as_failure(it);
        report.outcomes.iter().filter(|outcome| passes(outcome) == works).map(|outcome| outcome.node).collect()
    };
    let (good, bad) = (nodes(true), nodes(false));
    if !good.iter().chain(&bad).any(|node| is_selectable(node)) {
        return Vec::new();
    }
    let commands = commands(&good, &bad);
    let heading = match commands.len() {
        _ if good.is_empty() => "No node type is known to work.",
        0 => "No partition or constraint selects only the node types that work.",
        1 => "To get the nodes that work:",
        _ => "To get the nodes that work, use one of:",
    };
    [heading.to_owned()].into_iter().chain(commands.iter().map(|options| format!("  sbatch {options}"))).collect()
}

fn is_selectable(node: &NodeType) -> bool {
    node.partition.is_some() || node.constraint.is_some()
}

/// A job gets a node that is in one of its partitions and has one of its features.
struct Request<'a> {
    partitions: Vec<&'a str>,
    constraints: Vec<&'a str>,
}

impl<'a> Request<'a> {
    /// Names only what all of `nodes` have: an option that one of them lacks would shut it out.
    fn of(nodes: &[&'a NodeType]) -> Request<'a> {
        let all = |field: fn(&NodeType) -> Option<&str>| {
            let values: Vec<&str> = nodes.iter().map(|node| field(node)).collect::<Option<_>>().unwrap_or_default();
            let is_first = |&(index, value): &(usize, &&str)| !values[..index].contains(value);
            values.iter().enumerate().filter(is_first).map(|(_, value)| *value).collect()
        };
        Request {
            partitions: all(|node| node.partition.as_deref()),
            constraints: all(|node| node.constraint.as_deref()),
        }
    }

    /// A node type is taken to have no partition and no feature but those that it names.
    fn admits(&self, node: &NodeType) -> bool {
        let allows = |wanted: &[&str], own: &Option<String>| {
            wanted.is_empty() || wanted.iter().any(|it| Some(*it) == own.as_deref())
        };
        allows(&self.partitions, &node.partition) && allows(&self.constraints, &node.constraint)
    }

    fn options(&self) -> String {
        let grouped = |text: &&str| {
            if text.contains('&') && self.constraints.len() > 1 { format!("({text})") } else { text.to_string() }
        };
        let constraints: Vec<String> = self.constraints.iter().map(grouped).collect();
        let options = [("partition", self.partitions.join(",")), ("constraint", constraints.join("|"))];
        let given = options.iter().filter(|(_, value)| !value.is_empty());
        given.map(|(name, value)| format!("--{name}={}", quote(value))).collect::<Vec<_>>().join(" ")
    }
}

/// Puts the good node types into as few requests as keep out the bad ones.
fn commands(good: &[&NodeType], bad: &[&NodeType]) -> Vec<String> {
    let is_safe = |group: &[&NodeType]| {
        let request = Request::of(group);
        !request.options().is_empty() && !bad.iter().any(|node| request.admits(node))
    };
    let mut groups: Vec<Vec<&NodeType>> = Vec::new();
    for node in good.iter().filter(|node| is_safe(&[node])) {
        match groups.iter_mut().find(|group| is_safe(&[group.as_slice(), &[node]].concat())) {
            Some(group) => group.push(node),
            None => groups.push(vec![node]),
        }
    }
    groups.iter().map(|group| Request::of(group).options()).collect()
}

/// As one word of a shell.
fn quote(text: &str) -> String {
    let is_plain = text.chars().all(|character| character.is_ascii_alphanumeric() || "_-.,:+/".contains(character));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From `partition/constraint` words.
    fn nodes(text: &str) -> Vec<NodeType> {
        let part = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
        let node = |(partition, constraint)| NodeType {
            partition: part(partition),
            constraint: part(constraint),
            ..NodeType::default()
        };
        text.split_whitespace().map(|word| node(word.split_once('/').unwrap())).collect()
    }

    #[test]
    fn options_select_the_good_nodes_and_no_bad_one() {
        let cases: &[(&str, &str, &[&str])] = &[
            ("new/ big/", "old/", &["--partition=new,big"]),
            ("/a100 /h100", "/v100", &["--constraint='a100|h100'"]),
            ("gpu/a100 gpu/h100", "gpu/v100", &["--partition=gpu --constraint='a100|h100'"]),
            ("new/ /h100", "old/", &["--partition=new", "--constraint=h100"]),
            ("a/x b/y", "a/y", &["--partition=a --constraint=x", "--partition=b --constraint=y"]),
            ("gpu/ new/", "gpu/", &["--partition=new"]),
            ("gpu/", "gpu/v100", &[]),
            ("/a&b /c", "", &["--constraint='(a&b)|c'"]),
            ("$(it's)/", "", &[r"--partition='$(it'\''s)'"]),
        ];
        for (good, bad, expected) in cases {
            let (good, bad) = (nodes(good), nodes(bad));
            assert_eq!(commands(&good.iter().collect::<Vec<_>>(), &bad.iter().collect::<Vec<_>>()), *expected);
        }
    }
}
