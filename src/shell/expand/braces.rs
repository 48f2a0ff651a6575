//! `{a,b}` and `{1..9}`.

use crate::shell::limits::WORDS;
use crate::shell::syntax::{Part, Word, push_literal};
use crate::shell::{Outcome, Shell, integer};

/// Braces count only where they are written without quotes.
#[derive(Clone, Copy)]
enum Atom<'a> {
    Byte(u8),
    Other(&'a Part),
}

type Atoms<'a> = Vec<Atom<'a>>;

impl Shell {
    /// The words that `word` stands for, or `None` if it is just itself.
    pub(super) fn expand_braces(&self, word: &[Part]) -> Outcome<Option<Vec<Word>>> {
        let has_brace = word.iter().any(|part| matches!(part, Part::Literal(text) if text.contains(&b'{')));
        if !has_brace || !self.is_on("braceexpand") {
            return Ok(None);
        }
        let atoms = word.iter().flat_map(|part| match part {
            Part::Literal(text) => text.iter().copied().map(Atom::Byte).collect(),
            other => vec![Atom::Other(other)],
        });
        let (mut pending, mut words, mut size) = (vec![atoms.collect::<Atoms>()], Vec::new(), 0);
        while let Some(atoms) = pending.pop() {
            self.check_time()?;
            let Some((open, close, choices)) = first_group(&atoms) else {
                words.push(to_word(&atoms));
                continue;
            };
            for choice in choices.iter().rev() {
                let joined = [&atoms[..open], choice, &atoms[close + 1..]].concat();
                size += joined.iter().map(weight).sum::<usize>();
                pending.push(joined);
                self.check_size(size, words.len() + pending.len())?;
            }
        }
        Ok(Some(words))
    }
}

/// Roughly the bytes that a copy takes.
fn weight(atom: &Atom) -> usize {
    match atom {
        Atom::Byte(_) => 4,
        Atom::Other(Part::Literal(text) | Part::Quoted(text) | Part::Backquoted(text)) => 32 + text.len(),
        Atom::Other(Part::DoubleQuoted(inner) | Part::Arithmetic(inner)) => {
            inner.iter().map(|part| weight(&Atom::Other(part))).sum()
        }
        Atom::Other(_) => 32,
    }
}

fn to_word(atoms: &[Atom]) -> Word {
    let mut word = Word::new();
    for atom in atoms {
        match *atom {
            Atom::Byte(byte) => push_literal(&mut word, byte),
            Atom::Other(part) => word.push(part.clone()),
        }
    }
    word
}

/// The leftmost pair of braces that holds choices, and those.
fn first_group<'a>(atoms: &[Atom<'a>]) -> Option<(usize, usize, Vec<Atoms<'a>>)> {
    // Each open brace, with the commas that stand directly in it.
    let (mut open, mut first) = (Vec::<Vec<usize>>::new(), None::<Vec<usize>>);
    for (index, atom) in atoms.iter().enumerate() {
        match atom {
            Atom::Byte(b'{') => open.push(vec![index]),
            Atom::Byte(b',') => open.last_mut().into_iter().for_each(|marks| marks.push(index)),
            Atom::Byte(b'}') if let Some(mut marks) = open.pop() => {
                marks.push(index);
                let is_first = first.as_ref().is_none_or(|first| marks[0] < first[0]);
                if is_first && (marks.len() > 2 || sequence(&atoms[marks[0] + 1..index]).is_some()) {
                    first = Some(marks);
                }
            }
            _ => {}
        }
    }
    let marks = first?;
    let (start, end) = (marks[0], marks[marks.len() - 1]);
    let choices = match marks.len() {
        2 => sequence(&atoms[start + 1..end])?,
        _ => marks.windows(2).map(|pair| atoms[pair[0] + 1..pair[1]].to_vec()).collect(),
    };
    Some((start, end, choices))
}

/// The items of `1..9`, `01..10..3` or `a..z`. One more than the limit is enough to have them refused.
fn sequence<'a>(atoms: &[Atom]) -> Option<Vec<Atoms<'a>>> {
    let as_character = |atom: &Atom| if let Atom::Byte(byte) = atom { Some(char::from(*byte)) } else { None };
    let text: String = atoms.get(..64).map_or(atoms, |_| &[]).iter().map(as_character).collect::<Option<_>>()?;
    let (from, to, step) = match text.split("..").collect::<Vec<_>>()[..] {
        [from, to] => (from, to, 1),
        [from, to, step] => (from, to, integer(step.as_bytes())?.saturating_abs().max(1)),
        _ => return None,
    };
    let (first, last, is_letters) = match (from.as_bytes(), to.as_bytes()) {
        (&[from], &[to]) if from.is_ascii_alphabetic() && to.is_ascii_alphabetic() => (from.into(), to.into(), true),
        (from, to) => (integer(from)?, integer(to)?, false),
    };
    let is_padded = [from, to].iter().any(|end| matches!(end.trim_start_matches('-').as_bytes(), [b'0', _, ..]));
    let width = if is_padded { from.len().max(to.len()) } else { 0 };
    let numbers =
        std::iter::successors(Some(first), |number| number.checked_add(if first <= last { step } else { -step }));
    let numbers = numbers.take_while(|number| (first.min(last)..=first.max(last)).contains(number)).take(WORDS + 1);
    let texts = numbers.map(|number| if is_letters { vec![number as u8] } else { format!("{number:0width$}").into() });
    Some(texts.map(|text| text.into_iter().map(Atom::Byte).collect()).collect())
}
