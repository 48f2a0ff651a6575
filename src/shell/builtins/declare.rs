//! `declare`, its other names, and `unset`.

use std::collections::BTreeMap;

use crate::shell::parse::Parser;
use crate::shell::quoting::double_quote;
use crate::shell::variables::{Value, Variable, split_target};
use crate::shell::{Bytes, Flow, Outcome, Shell, name_length, shown};

/// Follows the `=` of an argument that was written as an array. No value can hold this byte.
pub const ARRAY_MARK: u8 = 0;

/// The attribute letters that follow `-` and `+`.
#[derive(Default)]
struct Changes {
    on: Bytes,
    off: Bytes,
}

pub fn declare(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let (verb, mut operands, mut changes) = (&command[0][..], &command[1..], Changes::default());
    while let Some([sign @ (b'-' | b'+'), letters @ ..]) = operands.first().map(Vec::as_slice) {
        operands = &operands[1..];
        if letters == b"-" {
            break;
        }
        if *sign == b'-' { &mut changes.on } else { &mut changes.off }.extend(letters);
    }
    match verb {
        b"export" if changes.on.contains(&b'n') => {
            changes.on.retain(|&letter| letter != b'n');
            changes.off.push(b'x');
        }
        b"export" => changes.on.push(b'x'),
        b"readonly" => changes.on.push(b'r'),
        b"local" if !shell.variables.is_in_function() => return shell.fail("local: not in a function"),
        _ => {}
    }
    if changes.on.contains(&b'f') || changes.on.contains(&b'F') {
        return declare_functions(shell, operands, &changes);
    }
    if operands.is_empty() || changes.on.contains(&b'p') {
        return print_variables(shell, operands, &changes);
    }
    let is_local =
        shell.variables.is_in_function() && !matches!(verb, b"export" | b"readonly") && !changes.on.contains(&b'g');
    let mut status = 0;
    for operand in operands {
        match declare_variable(shell, operand, &changes, is_local) {
            Err(Flow::Abandon) => status = 1,
            outcome => outcome?,
        }
    }
    Ok(status)
}

fn declare_variable(shell: &mut Shell, operand: &[u8], changes: &Changes, is_local: bool) -> Outcome<()> {
    let has_subscript = operand.get(name_length(operand)) == Some(&b'[');
    let start = if has_subscript { memchr::memchr(b']', operand).unwrap_or(0) } else { 0 };
    let (target, value) = match memchr::memchr(b'=', &operand[start..]) {
        Some(offset) => (&operand[..start + offset], Some(&operand[start + offset + 1..])),
        None => (operand, None),
    };
    let (target, is_append) = target.strip_suffix(b"+").map_or((target, false), |target| (target, true));
    let (name, subscript) = split_target(target).ok_or_else(|| shell.bad_name(target))?;
    shell.charge(name.len())?;
    if is_local && !shell.variables.get(name).is_some_and(|outer| outer.is_read_only) {
        shell.variables.shadow(name, true);
    }
    if changes.on.contains(&b'n') {
        shell.variables.entry(name).is_reference = true;
        value.into_iter().for_each(|target| shell.set(name, target));
        return Ok(());
    }
    let name = if changes.off.contains(&b'n') { name.into() } else { shell.resolve(name) };
    let variable = shell.variables.entry(&name);
    for (letter, attribute) in [
        (b'x', &mut variable.is_exported),
        (b'i', &mut variable.is_integer),
        (b'l', &mut variable.is_lower_case),
        (b'u', &mut variable.is_upper_case),
        (b'n', &mut variable.is_reference),
    ] {
        *attribute = changes.on.contains(&letter) || (*attribute && !changes.off.contains(&letter));
    }
    if changes.on.contains(&b'A') && !matches!(variable.value, Value::Associative(_)) {
        shell.writable(&name)?.value = Value::Associative(BTreeMap::new());
    } else if changes.on.contains(&b'a') {
        variable.value.make_array();
    }
    let is_array = matches!(*shell.value(&name), Value::Indexed(_) | Value::Associative(_)) && subscript.is_none();
    let array = value.and_then(|value| match value {
        [ARRAY_MARK, text @ ..] => Some(text),
        [b'(', .., b')'] if is_array => Some(value),
        _ => None,
    });
    if let Some(text) = array {
        let words = Parser::array(text).map_err(|error| shell.abandon(error.cause))?;
        let elements = shell.expand_elements(&words)?;
        shell.assign_array(&name, elements, is_append)?;
    } else if let Some(value) = value {
        shell.assign_element(&name, subscript, value.to_vec(), is_append)?;
    }
    shell.variables.entry(&name).is_read_only |= changes.on.contains(&b'r');
    Ok(())
}

fn declare_functions(shell: &mut Shell, names: &[Bytes], changes: &Changes) -> Outcome {
    let all: Vec<Bytes> = shell.functions.keys().filter(|_| names.is_empty()).cloned().collect();
    let mut status = 0;
    for name in names.iter().chain(&all) {
        let Some(defined) = shell.functions.get_mut(name) else {
            status = 1;
            continue;
        };
        let function = defined.function.clone();
        if changes.on.contains(&b'x') || changes.off.contains(&b'x') || changes.on.contains(&b'r') {
            let is_exported = changes.on.contains(&b'x') && !names.is_empty();
            defined.is_exported = is_exported || (defined.is_exported && !changes.off.contains(&b'x'));
        } else if !changes.on.contains(&b'F') {
            shell.print_line(&[name, b" () \n", &function.text])?;
        } else {
            shell.print_line(&[if names.is_empty() { b"declare -f " } else { b"" }, name])?;
        }
    }
    Ok(status)
}

fn print_variables(shell: &Shell, names: &[Bytes], changes: &Changes) -> Outcome {
    let mut status = 0;
    for name in names {
        status |= match shell.variables.get(&shown(name)) {
            Some(variable) => shell.print(&declaration(&shown(name), variable))?,
            None => shell.fail(format_args!("declare: {}: not found", shown(name)))?,
        };
    }
    for (name, variable) in shell.variables.visible().into_iter().filter(|_| names.is_empty()) {
        let is_met = |&letter: &u8| b"pg".contains(&letter) || variable.attributes().contains(char::from(letter));
        if changes.on.iter().all(is_met) {
            status |= shell.print(&declaration(name, variable))?;
        }
    }
    Ok(status)
}

fn declaration(name: &str, variable: &Variable) -> Bytes {
    let attributes = variable.attributes();
    let start = format!("declare -{} {name}", if attributes.is_empty() { "-" } else { &attributes });
    let value = match &variable.value {
        Value::Unset => Bytes::new(),
        Value::Text(text) => [b"=", &double_quote(text)[..]].concat(),
        array => [b"=", &array_text(array)[..]].concat(),
    };
    [start.as_bytes(), &value, b"\n"].concat()
}

pub fn array_text(array: &Value) -> Bytes {
    let elements = array.keys().into_iter().zip(array.items()).map(|(key, item)| {
        let key = if key.iter().all(u8::is_ascii_alphanumeric) { key } else { double_quote(&key) };
        [b"[", &key[..], b"]=", &double_quote(item)].concat()
    });
    [b"(", &elements.collect::<Vec<_>>().join(&b' ')[..], b")"].concat()
}

pub fn unset(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let parsed = shell.parse_options(command, "fvn")?;
    let mut status = 0;
    for operand in parsed.operands {
        let is_variable = |name| parsed.has(b'v') || shell.variables.get(name).is_some();
        match split_target(operand).filter(|(name, _)| !parsed.has(b'f') && is_variable(name)) {
            None => drop(shell.functions.remove(operand)),
            Some((name, None)) if parsed.has(b'n') => shell.unset(name),
            Some((name, _)) if shell.writable(name).is_err() => status = 1,
            Some((name, None | Some(b"@" | b"*"))) => shell.unset(&shell.resolve(name)),
            Some((name, Some(subscript))) => shell.remove_element(name, subscript)?,
        }
    }
    Ok(status)
}
