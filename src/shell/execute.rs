//! Runs lists and compound commands.

use std::rc::Rc;

use super::parse::{Parser, SyntaxError};
use super::syntax::{Arm, Chain, Command, Ending, Kind, List, Pipeline, Word};
use super::{Bytes, Defined, Flow, Frame, Outcome, Powers, Shell, Stop};

impl Shell {
    /// Runs text in the current place, as `eval` does.
    pub(super) fn evaluate(&mut self, text: &[u8]) -> Outcome {
        let text: Bytes = text.iter().copied().filter(|&byte| byte != 0).collect();
        self.holding(text.len(), |shell| {
            let (mut parser, mut status) = (Parser::new(&text, shell.line.max(1)), 0);
            loop {
                status = match parser.next_line() {
                    Ok(None) => return Ok(status),
                    Ok(Some(list)) => match shell.holding(parser.size(), |shell| shell.run_list(&list)) {
                        Err(Flow::Abandon) => shell.conclude(1)?,
                        outcome => outcome?,
                    },
                    Err(error) if shell.powers == Powers::VariablesOnly => return Err(shell.syntax_failure(error)),
                    Err(error) => {
                        shell.line = error.line;
                        return shell.fail(format_args!("syntax error: {}", error.cause)).map(|_| 2);
                    }
                };
            }
        })
    }

    pub(super) fn syntax_failure(&mut self, error: SyntaxError) -> Flow {
        self.line = error.line;
        self.give_up(format_args!("syntax error: {}", error.cause))
    }

    pub(super) fn source_text(&mut self, file: &[u8], text: &[u8]) -> Outcome {
        self.in_frame(b"source", file.into(), |shell| shell.evaluate(&crate::format::text::normalise(text)))
    }

    /// Runs a function's body or a sourced file, which `return` leaves.
    pub(super) fn in_frame(
        &mut self,
        name: &[u8],
        file: Rc<[u8]>,
        body: impl FnOnce(&mut Shell) -> Outcome,
    ) -> Outcome {
        let caller = std::mem::replace(&mut self.file, file);
        self.frames.push(Frame { name: name.to_vec(), file: caller.clone() });
        let (line, loops) = (std::mem::take(&mut self.line), std::mem::take(&mut self.loops));
        let outcome = body(self);
        self.frames.pop();
        (self.file, self.line, self.loops) = (caller, line, loops);
        match outcome {
            Err(Flow::Return(status)) => Ok(status),
            outcome => outcome,
        }
    }

    pub(super) fn run_list(&mut self, list: &List) -> Outcome {
        let mut status = 0;
        for chain in list {
            status = if chain.is_background { self.start_in_background(chain)? } else { self.run_chain(chain)? };
            self.status = status;
        }
        Ok(status)
    }

    pub(super) fn run_chain(&mut self, chain: &Chain) -> Outcome {
        for (index, pipeline) in chain.pipelines.iter().enumerate() {
            if pipeline.after_success.is_none_or(|after_success| after_success == (self.status == 0)) {
                let is_tested = index + 1 < chain.pipelines.len() || pipeline.is_negated;
                let status = self.tested(is_tested, |shell| shell.run_pipeline(pipeline))?;
                self.status = if pipeline.is_negated { (status == 0).into() } else { status };
            }
        }
        Ok(self.status)
    }

    fn run_pipeline(&mut self, pipeline: &Pipeline) -> Outcome {
        let [command] = &pipeline.commands[..] else {
            let statuses = self.run_piped(&pipeline.commands)?;
            let counts = |status: &u8| *status != 0 || !self.is_on("pipefail");
            let status = statuses.iter().copied().rfind(counts).unwrap_or(0);
            self.children.pipeline_statuses = statuses;
            return self.conclude(status);
        };
        let status = self.run_command(command, false)?;
        if !matches!(command.kind, Kind::Simple { .. } | Kind::Subshell(_) | Kind::Arithmetic(_) | Kind::Condition(_)) {
            return Ok(status);
        }
        self.children.pipeline_statuses = vec![status];
        self.conclude(status)
    }

    /// Records a status, and applies `set -e` to it.
    fn conclude(&mut self, status: u8) -> Outcome {
        self.status = status;
        if status != 0 && self.tests == 0 && self.is_on("errexit") {
            return Err(Flow::Stop(Stop::Exit(status)));
        }
        Ok(status)
    }

    fn tested(&mut self, is_tested: bool, run: impl FnOnce(&mut Shell) -> Outcome) -> Outcome {
        self.tests += usize::from(is_tested);
        let outcome = run(self);
        self.tests -= usize::from(is_tested);
        outcome
    }

    fn succeeds(&mut self, condition: &List) -> Outcome<bool> {
        Ok(self.tested(true, |shell| shell.run_list(condition))? == 0)
    }

    /// `is_last` says that this process has nothing else to do, so that a program may replace it.
    pub(super) fn run_command(&mut self, command: &Command, is_last: bool) -> Outcome {
        self.line = command.line;
        let mark = self.descriptors.mark();
        let outcome = self.deeper(|shell| match &command.kind {
            Kind::Simple { assignments, words } => shell.run_simple(assignments, words, &command.redirects, is_last),
            _ if !shell.redirect(&command.redirects, false)? => Ok(1),
            kind => shell.run_compound(kind),
        });
        self.descriptors.undo(mark);
        outcome
    }

    fn run_compound(&mut self, kind: &Kind) -> Outcome {
        match kind {
            Kind::Simple { assignments, words } => self.run_simple(assignments, words, &[], false),
            Kind::Group(body) => self.run_list(body),
            Kind::Subshell(body) => self.run_subshell(body),
            Kind::If { branches, otherwise } => {
                for (condition, body) in branches {
                    if self.succeeds(condition)? {
                        return self.run_list(body);
                    }
                }
                self.run_list(otherwise)
            }
            Kind::While { is_until, condition, body } => {
                self.repeat(body, |shell| Ok(shell.succeeds(condition)? != *is_until))
            }
            Kind::For { name, words, body } => {
                let items = words.as_ref().map_or(Ok(self.arguments.clone()), |words| self.expand_words(words))?;
                let (size, mut items) = (super::command::size(&items), items.into_iter());
                let next =
                    |shell: &mut Shell| items.next().map_or(Ok(false), |item| shell.assign(name, item).map(|()| true));
                self.holding(size, |shell| shell.repeat(body, next))
            }
            Kind::Count { start, condition, step, body } => {
                let mut next = start;
                self.repeat(body, |shell| {
                    shell.expand_number(next)?;
                    next = step;
                    let condition = shell.expand_quoted(condition)?;
                    Ok(condition.trim_ascii().is_empty() || shell.calculate(&condition)? != 0)
                })
            }
            Kind::Case { subject, arms } => self.run_case(subject, arms),
            Kind::Function(function) => {
                self.charge(function.size)?;
                let is_exported = self.functions.get(&function.name).is_some_and(|known| known.is_exported);
                let defined = Defined { function: function.clone(), file: self.file.clone(), is_exported };
                self.functions.insert(function.name.clone(), defined);
                Ok(0)
            }
            Kind::Arithmetic(expression) => match self.expand_number(expression) {
                Err(Flow::Abandon) => Ok(1),
                value => Ok((value? == 0).into()),
            },
            Kind::Condition(condition) => match self.holds(condition) {
                Err(Flow::Abandon) => Ok(2),
                holds => Ok((!holds?).into()),
            },
        }
    }

    fn repeat(&mut self, body: &List, mut goes_on: impl FnMut(&mut Shell) -> Outcome<bool>) -> Outcome {
        self.loops += 1;
        let mut status = 0;
        let outcome = loop {
            let round = self.check_time().and_then(|()| goes_on(self)?.then(|| self.run_list(body)).transpose());
            status = match round {
                Ok(Some(status)) => status,
                Ok(None) => break Ok(status),
                Err(Flow::Continue(1)) => 0,
                Err(Flow::Break(1)) => break Ok(0),
                Err(Flow::Continue(count)) => break Err(Flow::Continue(count - 1)),
                Err(Flow::Break(count)) => break Err(Flow::Break(count - 1)),
                Err(flow) => break Err(flow),
            };
        };
        self.loops -= 1;
        outcome
    }

    fn run_case(&mut self, subject: &Word, arms: &[Arm]) -> Outcome {
        let subject = self.expand_text(subject)?;
        let (mut status, mut falls_through) = (0, false);
        for arm in arms {
            let mut is_taken = falls_through;
            for pattern in &arm.patterns {
                is_taken = is_taken || self.word_matches(pattern, &subject)?;
            }
            if is_taken {
                status = self.holding(subject.len(), |shell| shell.run_list(&arm.body))?;
                falls_through = arm.ending == Ending::FallThrough;
                if arm.ending == Ending::Stop {
                    break;
                }
            }
        }
        Ok(status)
    }

    pub(super) fn word_matches(&mut self, pattern: &Word, text: &[u8]) -> Outcome<bool> {
        let pattern = self.expand_pattern(pattern, self.is_on("nocasematch"))?;
        self.matches(&pattern, text)
    }
}
