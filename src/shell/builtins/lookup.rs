//! What a command's name stands for.

use crate::shell::{Bytes, Outcome, Shell, as_path, find_program, quote, shown};

const KEYWORDS: &str = "if then else elif fi case esac for while until do done in function time { } ! [[ ]]";

/// Every meaning of a name, strongest first: its kind, and what `command -v` prints.
fn meanings(shell: &Shell, name: &[u8]) -> Vec<(&'static str, Bytes)> {
    let all = [
        shell.aliases.get(name).map(|text| ("alias", [b"alias ", name, b"=", &quote(text)].concat())),
        KEYWORDS.split(' ').any(|keyword| keyword.as_bytes() == name).then(|| ("keyword", name.to_vec())),
        shell.functions.contains_key(name).then(|| ("function", name.to_vec())),
        super::find(name).map(|_| ("builtin", name.to_vec())),
        find_program(name, &shell.search_path()).ok().map(|path| ("file", path)),
    ];
    all.into_iter().flatten().collect()
}

fn print_sentence(shell: &Shell, name: &[u8], (kind, text): &(&str, Bytes)) -> Outcome {
    match *kind {
        "file" => shell.print_line(&[name, b" is ", text]),
        "alias" => shell.print_line(&[name, b" is an alias"]),
        "function" => shell.print_line(&[name, b" is a function"]),
        _ => shell.print_line(&[name, b" is a shell ", kind.as_bytes()]),
    }
}

pub fn command(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let parsed = shell.parse_options(command, "pvV")?;
    let Some(name) = parsed.operands.first() else { return Ok(0) };
    if command[0] == b"builtin" && super::find(name).is_none() {
        return shell.fail(format_args!("builtin: {} is not one", shown(name)));
    }
    if !parsed.has(b'v') && !parsed.has(b'V') {
        return shell.deeper(|shell| shell.run_builtin_or_program(parsed.operands, false));
    }
    let mut status = 1;
    for name in parsed.operands {
        if let Some(meaning) = meanings(shell, name).first() {
            status =
                if parsed.has(b'V') { print_sentence(shell, name, meaning) } else { shell.print_line(&[&meaning.1]) }?;
        }
    }
    Ok(status)
}

pub fn describe(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let parsed = shell.parse_options(command, "aftpP")?;
    let is_terse = parsed.has(b't') || parsed.has(b'p') || parsed.has(b'P');
    let mut status = 0;
    for name in parsed.operands {
        let mut found = meanings(shell, name);
        found.retain(|(kind, _)| *kind == "file" || !(parsed.has(b'P') || (parsed.has(b'f') && *kind == "function")));
        if found.is_empty() {
            status = if is_terse { 1 } else { shell.fail(format_args!("type: {}: not found", shown(name)))? };
        }
        for meaning in found.iter().take(if parsed.has(b'a') { usize::MAX } else { 1 }) {
            status |= match meaning {
                (kind, _) if parsed.has(b't') => shell.print_line(&[kind.as_bytes()])?,
                ("file", path) if is_terse => shell.print_line(&[path])?,
                _ if is_terse => 0,
                _ => print_sentence(shell, name, meaning)?,
            };
        }
    }
    Ok(status)
}

/// `compgen`, as far as scripts use it to list variables, functions and files.
pub fn list_names(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let parsed = shell.parse_options(command, "evA:G:")?;
    let exported_only = parsed.has(b'e') || parsed.value(b'A') == Some(b"export");
    let mut names = match (parsed.value(b'G'), parsed.value(b'A')) {
        (Some(pattern), _) => shell
            .glob(pattern)?
            .unwrap_or_else(|| as_path(pattern).exists().then(|| pattern.to_vec()).into_iter().collect()),
        (None, Some(b"function")) => shell.functions.keys().cloned().collect(),
        (None, None | Some(b"variable" | b"export")) => {
            let mut variables = shell.variables.visible();
            variables
                .retain(|_, variable| variable.value.first().is_some() && (variable.is_exported || !exported_only));
            variables.into_keys().map(Bytes::from).collect()
        }
        (None, Some(kind)) => return shell.fail(format_args!("compgen: -A {} is not supported", shown(kind))),
    };
    names.retain(|name| parsed.operands.first().is_none_or(|prefix| name.starts_with(prefix)));
    if names.is_empty() { Ok(1) } else { shell.print_line(&[&names.join(&b'\n')]) }
}

pub fn alias(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let operands = shell.parse_options(command, "p")?.operands;
    let all: Vec<Bytes> = shell.aliases.keys().filter(|_| operands.is_empty()).cloned().collect();
    let mut status = 0;
    for operand in operands.iter().chain(&all) {
        shell.charge(operand.len())?;
        match (memchr::memchr(b'=', operand), shell.aliases.get(operand)) {
            (Some(mark), _) => drop(shell.aliases.insert(operand[..mark].to_vec(), operand[mark + 1..].to_vec())),
            (None, Some(text)) => status |= shell.print_line(&[b"alias ", operand, b"=", &quote(text)])?,
            (None, None) => status = shell.fail(format_args!("alias: {}: not found", shown(operand)))?,
        }
    }
    Ok(status)
}

pub fn unalias(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let parsed = shell.parse_options(command, "a")?;
    let missing = parsed.operands.iter().filter(|name| shell.aliases.remove(*name).is_none()).count();
    shell.aliases.retain(|_, _| !parsed.has(b'a'));
    if missing == 0 { Ok(0) } else { shell.fail("unalias: no such alias") }
}
