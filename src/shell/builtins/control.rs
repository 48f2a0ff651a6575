//! Builtins that decide what runs next.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::shell::{Bytes, Flow, Outcome, Powers, Shell, Stop, as_path, shown};

pub fn leave_loop(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let count = command.get(1).map_or(Ok(1), |count| shell.number(count))?.max(1) as usize;
    match count.min(shell.loops) {
        0 => Ok(0),
        count if command[0] == b"break" => Err(Flow::Break(count)),
        count => Err(Flow::Continue(count)),
    }
}

pub fn leave(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let status = command.get(1).map_or(shell.status, |status| shell.number(status).unwrap_or(2) as u8);
    Err(if command[0] == b"return" { Flow::Return(status) } else { Flow::Stop(Stop::Exit(status)) })
}

pub fn source(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let Some((name, arguments)) = shell.parse_options(command, "")?.operands.split_first() else {
        return shell.fail("source: the file's name is missing").map(|_| 2);
    };
    let directories = if name.contains(&b'/') { None } else { shell.text("PATH") };
    let mut candidates = directories
        .iter()
        .flat_map(|all| all.split(|&byte| byte == b':'))
        .map(|directory| [directory, b"/", name].concat());
    let path = candidates.find(|path| as_path(path).is_file()).unwrap_or_else(|| name.clone());
    let text = match shell.read_file(&path) {
        Ok(text) => text,
        Err(error) => return shell.fail_on(&path, &error),
    };
    let outer = (!arguments.is_empty()).then(|| std::mem::replace(&mut shell.arguments, arguments.to_vec()));
    let outcome = shell.source_text(&path, &text);
    if let Some(outer) = outer {
        shell.arguments = outer;
    }
    outcome
}

pub fn eval(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let skipped = 1 + usize::from(command.get(1).is_some_and(|word| word == b"--"));
    shell.evaluate(&command[skipped..].join(&b' '))
}

pub fn exec(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    match shell.parse_options(command, "")?.operands {
        [] => Ok(0),
        command if shell.children.generation > 0 || shell.powers == Powers::VariablesOnly => {
            Err(Flow::Stop(Stop::Exit(shell.run_program(command, true)?)))
        }
        command => {
            // The caller asks for the variables only after the scopes of this command and its callers are gone.
            shell.variables.flatten();
            Err(Flow::Stop(Stop::Exec(command.to_vec())))
        }
    }
}

pub fn calculate(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let last = command[1..].iter().try_fold(0, |_, expression| shell.calculate(expression))?;
    Ok((last == 0).into())
}

/// Only a subshell ever exits: the first process becomes the job, whose signals are not the script's to catch.
pub fn trap(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    match shell.parse_options(command, "lp")?.operands {
        [action, events @ ..]
            if shell.children.generation > 0 && events.iter().any(|event| event == b"EXIT" || event == b"0") =>
        {
            shell.children.exit_trap = (action != b"-").then(|| action.clone());
        }
        [action, _, ..] if action != b"-" => shell.complain("trap has no effect in an environment script"),
        _ => {}
    }
    Ok(0)
}

pub fn wait(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let mut status = 0;
    if command.len() == 1 {
        std::mem::take(&mut shell.children.background).into_iter().for_each(|child| _ = shell.reap(child));
    }
    for word in &command[1..] {
        let wanted = shell.number(word)?;
        let place = shell.children.background.iter().position(|child| i64::from(child.as_raw()) == wanted);
        status = place.map(|place| shell.children.background.remove(place)).map_or(127, |child| shell.reap(child));
    }
    shell.check_time().map(|()| status)
}

pub fn signal(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    if shell.powers == Powers::VariablesOnly {
        return shell.run_program(command, false);
    }
    let (name, targets) = match &command[1..] {
        [option, name, targets @ ..] if option == b"-s" => (&name[..], targets),
        [option, targets @ ..] if let Some(name) = option.strip_prefix(b"-") => (name, targets),
        targets => (&b"TERM"[..], targets),
    };
    let name = shown(name).to_uppercase();
    let signal = match name.parse::<i32>() {
        Ok(0) => Ok(None),
        Ok(number) => Signal::try_from(number).map(Some),
        Err(_) => format!("SIG{}", name.trim_start_matches("SIG")).parse().map(Some),
    };
    let Ok(signal) = signal else { return shell.fail(format_args!("kill: {name} is not a signal")) };
    let mut status = 0;
    for target in targets.iter().filter(|target| *target != b"--") {
        let Ok(pid) = shell.number(target)?.try_into() else { return shell.fail("kill: no such process") };
        if let Err(errno) = kill(Pid::from_raw(pid), signal) {
            status = shell.fail_on(target, &errno.into())?;
        }
    }
    Ok(status)
}
