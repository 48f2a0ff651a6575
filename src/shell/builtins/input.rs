//! Builtins that take text apart: `read`, `mapfile` and `getopts`.

use std::fs::File;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;

use super::Parsed;
use crate::report::Message;
use crate::shell::descriptors::await_ready;
use crate::shell::variables::split_target;
use crate::shell::{Bytes, Outcome, Shell, decimal, integer, shown};

/// A byte of a line, and whether a backslash protected it.
type Marked = (u8, bool);

fn input(shell: &Shell, parsed: &Parsed) -> Outcome<Rc<File>> {
    let number = parsed.value(b'u').map_or(Ok(0), |number| shell.number(number))?;
    shell
        .descriptor(number.try_into().unwrap_or(-1))
        .map_err(|error| shell.abandon(format_args!("read: {}", Message::from(error))))
}

fn delimiter(parsed: &Parsed) -> u8 {
    parsed.value(b'd').map_or(b'\n', |text| text.first().copied().unwrap_or(0))
}

fn array_name<'a>(shell: &Shell, text: &'a [u8]) -> Outcome<&'a str> {
    split_target(text).map(|(name, _)| name).ok_or_else(|| shell.bad_name(text))
}

/// A line and the status that it earns. Bytes are read singly, since the rest of the input may be the job's.
fn read_line(shell: &Shell, parsed: &Parsed) -> Outcome<(Vec<Marked>, u8)> {
    let file = input(shell, parsed)?;
    let most = parsed.value(b'n').or(parsed.value(b'N')).map_or(Ok(i64::MAX), |count| shell.number(count))?;
    let patience =
        parsed.value(b't').and_then(|seconds| Duration::try_from_secs_f64(shown(seconds).parse().ok()?).ok());
    let deadline =
        patience.and_then(|patience| Instant::now().checked_add(patience)).filter(|&end| end < shell.budget.deadline);
    let (mut line, mut is_protected, mut byte) = (Vec::new(), false, [0]);
    while (line.len() as i64) < most {
        if deadline.is_some_and(|deadline| !await_ready(&*file, PollFlags::POLLIN, deadline).unwrap_or(true)) {
            return Ok((line, 142));
        }
        let count = shell.read_some(&file, &mut byte).unwrap_or(0);
        shell.check_time()?;
        match (byte[0], std::mem::take(&mut is_protected)) {
            _ if count == 0 => return Ok((line, 1)),
            (b'\n', true) => {}
            (b'\\', false) if !parsed.has(b'r') => is_protected = true,
            (byte, false) if byte == delimiter(parsed) && !parsed.has(b'N') => break,
            (0, _) => {}
            marked => line.push(marked),
        }
        shell.check_size(line.len(), 0)?;
    }
    Ok((line, 0))
}

pub fn read(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let parsed = shell.parse_options(command, "rsea:d:n:N:p:t:u:")?;
    let (line, status) = read_line(shell, &parsed)?;
    let separators = shell.separators();
    let separates = |&(byte, is_protected): &Marked| !is_protected && separators.contains(&byte);
    let is_blank = |marked: &Marked| separates(marked) && b" \t\n".contains(&marked.0);
    let text = |marked: &[Marked]| marked.iter().map(|(byte, _)| *byte).collect::<Bytes>();
    let skip_blanks = |rest: &mut &[Marked]| *rest = &rest[rest.iter().take_while(|marked| is_blank(marked)).count()..];
    let take_field = |rest: &mut &[Marked]| {
        let field = text(rest.split_off(..rest.iter().position(separates).unwrap_or(rest.len())).unwrap_or_default());
        skip_blanks(rest);
        if rest.first().is_some_and(separates) {
            *rest = &rest[1..];
            skip_blanks(rest);
        }
        field
    };
    let mut rest = &line[..line.iter().rposition(|marked| !is_blank(marked)).map_or(0, |last| last + 1)];
    skip_blanks(&mut rest);
    if let Some(name) = parsed.value(b'a') {
        let mut fields = Vec::new();
        while !rest.is_empty() {
            fields.push(take_field(&mut rest));
            shell.check_size(0, fields.len())?;
        }
        shell.assign_list(array_name(shell, name)?, fields)?;
    } else if parsed.operands.is_empty() {
        shell.assign("REPLY", text(&line))?;
    }
    for (index, target) in parsed.operands.iter().enumerate() {
        let (remainder, field) = (rest, take_field(&mut rest));
        let takes_remainder = index + 1 == parsed.operands.len() && !rest.is_empty();
        shell.assign_target(target, if takes_remainder { text(remainder) } else { field })?;
    }
    Ok(status)
}

pub fn read_array(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let parsed = shell.parse_options(command, "td:s:u:")?;
    let name = array_name(shell, parsed.operands.first().map_or(b"MAPFILE", |name| name))?;
    let text = match shell.read_all(&*input(shell, &parsed)?) {
        Ok(text) => text,
        Err(error) => return shell.fail_on(&command[0], &error),
    };
    let (end, skipped) = (delimiter(&parsed), parsed.value(b's').map_or(Ok(0), |count| shell.number(count))?);
    shell.check_size(0, memchr::memchr_iter(end, &text).count())?;
    let lines = text.split_inclusive(|&byte| byte == end).skip(skipped.max(0) as usize);
    let is_kept = |byte: &u8| *byte != 0 && !(*byte == end && parsed.has(b't'));
    shell.assign_list(name, lines.map(|line| line.iter().copied().filter(is_kept).collect()).collect()).map(|()| 0)
}

pub fn next_option(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let [_, known, target, given @ ..] = command else {
        return shell.fail("getopts: an argument is missing").map(|_| 2);
    };
    let words = if given.is_empty() { shell.arguments.clone() } else { given.to_vec() };
    let mut index =
        shell.text("OPTIND").and_then(|text| integer(&text)).unwrap_or(1).clamp(1, i32::MAX.into()) as usize;
    let word = words.get(index - 1).map_or(&[][..], |word| word);
    let offset =
        Some(std::mem::take(&mut shell.option_offset)).filter(|&offset| offset + 1 < word.len()).unwrap_or(0) + 1;
    shell.unset("OPTARG");
    if word == b"--" || !matches!(word, [b'-', _, ..]) {
        shell.assign("OPTIND", decimal(index + usize::from(word == b"--")))?;
        return shell.assign_target(target, b"?".into()).map(|()| 1);
    }
    let (letter, attached) = (word[offset], &word[offset + 1..]);
    let place = known.iter().position(|&known| known == letter && letter != b':');
    let takes_value = place.is_some_and(|place| known.get(place + 1) == Some(&b':'));
    if takes_value || attached.is_empty() {
        index += 1;
    } else {
        shell.option_offset = offset;
    }
    let value = if attached.is_empty() { words.get(index - 1).cloned() } else { Some(attached.to_vec()) };
    let answer = match value {
        Some(value) if takes_value => {
            index += usize::from(attached.is_empty());
            shell.assign("OPTARG", value).map(|()| letter)?
        }
        _ if place.is_some() && !takes_value => letter,
        _ if known.starts_with(b":") => {
            shell.assign("OPTARG", vec![letter]).map(|()| if takes_value { b':' } else { b'?' })?
        }
        _ => shell.fail(format_args!("-{} is unknown or lacks its value", char::from(letter))).map(|_| b'?')?,
    };
    shell.assign("OPTIND", decimal(index))?;
    shell.assign_target(target, vec![answer]).map(|()| 0)
}
