//! Variables: scopes, arrays and assignment.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use nix::unistd::{getegid, geteuid, gethostname, getppid};

use super::limits::ITEM_BYTES;
use super::{Bytes, Outcome, Shell, decimal, is_name, name_length, path_bytes, shown};

#[derive(Clone, Default)]
pub enum Value {
    #[default]
    Unset,
    Text(Bytes),
    Indexed(BTreeMap<i64, Bytes>),
    Associative(BTreeMap<Bytes, Bytes>),
}

#[derive(Clone, Default)]
pub struct Variable {
    pub value: Value,
    pub is_exported: bool,
    pub is_read_only: bool,
    pub is_integer: bool,
    pub is_reference: bool,
    pub is_lower_case: bool,
    pub is_upper_case: bool,
}

#[derive(Default)]
struct Scope {
    variables: BTreeMap<String, Variable>,
    /// Otherwise it holds the assignments in front of one command.
    is_function: bool,
}

#[derive(Default)]
pub struct Variables {
    global: Scope,
    inner: Vec<Scope>,
    /// Bytes that running calls keep alive outside variables.
    pub held: usize,
}

/// An array's elements as they were assigned, each with the subscript that it was given.
pub type Elements = Vec<(Option<Bytes>, Bytes)>;

impl Value {
    pub fn list(items: impl IntoIterator<Item = Bytes>) -> Value {
        Value::Indexed((0..).zip(items).collect())
    }

    /// What `$name` gives.
    pub fn first(&self) -> Option<&[u8]> {
        match self {
            Value::Unset => None,
            Value::Text(text) => Some(text),
            Value::Indexed(items) => items.get(&0).map(Vec::as_slice),
            Value::Associative(items) => items.get(&b"0"[..]).map(Vec::as_slice),
        }
    }

    pub fn keys(&self) -> Vec<Bytes> {
        match self {
            Value::Indexed(items) => items.keys().map(decimal).collect(),
            Value::Associative(items) => items.keys().cloned().collect(),
            _ => self.first().map(|_| decimal(0)).into_iter().collect(),
        }
    }

    pub fn items(&self) -> Vec<&[u8]> {
        match self {
            Value::Indexed(items) => items.values().map(Vec::as_slice).collect(),
            Value::Associative(items) => items.values().map(Vec::as_slice).collect(),
            _ => self.first().into_iter().collect(),
        }
    }

    pub fn make_array(&mut self) {
        if matches!(self, Value::Unset | Value::Text(_)) {
            *self = Value::list(self.first().map(<[u8]>::to_vec));
        }
    }

    fn next_index(&self) -> i64 {
        match self {
            Value::Indexed(items) => items.last_key_value().map_or(0, |(last, _)| last.saturating_add(1)),
            _ => self.first().is_some().into(),
        }
    }
}

impl Variable {
    /// The letters that `declare` would need.
    pub fn attributes(&self) -> String {
        let letters = [
            ('a', matches!(self.value, Value::Indexed(_))),
            ('A', matches!(self.value, Value::Associative(_))),
            ('i', self.is_integer),
            ('n', self.is_reference),
            ('r', self.is_read_only),
            ('x', self.is_exported),
            ('l', self.is_lower_case),
            ('u', self.is_upper_case),
        ];
        letters.into_iter().filter_map(|(letter, is_on)| is_on.then_some(letter)).collect()
    }
}

impl Variables {
    fn scopes(&self) -> impl DoubleEndedIterator<Item = &Scope> {
        std::iter::once(&self.global).chain(&self.inner)
    }

    fn innermost(&mut self, wanted: impl Fn(&Scope) -> bool) -> &mut BTreeMap<String, Variable> {
        &mut self.inner.iter_mut().rfind(|scope| wanted(scope)).unwrap_or(&mut self.global).variables
    }

    pub fn get(&self, name: &str) -> Option<&Variable> {
        self.scopes().rev().find_map(|scope| scope.variables.get(name))
    }

    /// The visible variable, made global if it is new.
    pub fn entry(&mut self, name: &str) -> &mut Variable {
        self.innermost(|scope| scope.variables.contains_key(name)).entry(name.into()).or_default()
    }

    /// Gives the running function, or else the current command, a variable of its own.
    pub fn shadow(&mut self, name: &str, is_for_function: bool) -> &mut Variable {
        let is_exported = self.get(name).is_some_and(|outer| outer.is_exported);
        let scope = self.innermost(|scope| scope.is_function == is_for_function);
        scope.entry(name.into()).or_insert(Variable { is_exported, ..Variable::default() })
    }

    /// A function's own variable stays its own after this.
    pub fn remove(&mut self, name: &str) {
        match self.inner.iter_mut().rfind(|scope| scope.is_function).and_then(|scope| scope.variables.get_mut(name)) {
            Some(local) => *local = Variable::default(),
            None => drop(self.innermost(|scope| scope.variables.contains_key(name)).remove(name)),
        }
    }

    pub fn visible(&self) -> BTreeMap<&str, &Variable> {
        self.scopes().flat_map(|scope| &scope.variables).map(|(name, variable)| (name.as_str(), variable)).collect()
    }

    pub fn enter(&mut self, is_function: bool) {
        self.inner.push(Scope { is_function, ..Scope::default() });
    }

    pub fn leave(&mut self) {
        self.inner.pop();
    }

    /// Makes every visible variable global.
    pub fn flatten(&mut self) {
        self.global.variables.extend(self.inner.iter_mut().flat_map(|scope| std::mem::take(&mut scope.variables)));
    }

    pub fn is_in_function(&self) -> bool {
        self.inner.iter().any(|scope| scope.is_function)
    }

    pub fn size(&self) -> usize {
        let sizes = self.scopes().flat_map(|scope| &scope.variables).map(|(name, variable)| {
            let keys = variable.value.keys().iter().map(|key| key.len() + ITEM_BYTES).sum::<usize>();
            name.len() + ITEM_BYTES + keys + variable.value.items().iter().map(|item| item.len()).sum::<usize>()
        });
        self.held + sizes.sum::<usize>()
    }
}

/// Reads `name` or `name[subscript]`.
pub fn split_target(text: &[u8]) -> Option<(&str, Option<&[u8]>)> {
    let (name, rest) = text.split_at(name_length(text));
    let subscript = if rest.is_empty() { None } else { Some(rest.strip_prefix(b"[")?.strip_suffix(b"]")?) };
    std::str::from_utf8(name).ok().filter(|name| !name.is_empty()).map(|name| (name, subscript))
}

enum Key {
    Index(i64),
    Name(Bytes),
}

impl Shell {
    /// Follows `declare -n`.
    pub(super) fn resolve<'a>(&self, name: &'a str) -> Cow<'a, str> {
        let mut name = Cow::Borrowed(name);
        for _ in 0..8 {
            match self.variables.get(&name).filter(|variable| variable.is_reference).and_then(|v| v.value.first()) {
                Some(target) if is_name(target) => name = shown(target).into_owned().into(),
                _ => break,
            }
        }
        name
    }

    pub(super) fn value(&self, name: &str) -> Cow<'_, Value> {
        match self.variables.get(&self.resolve(name)) {
            Some(variable) => Cow::Borrowed(&variable.value),
            None if self.has_built_ins => Cow::Owned(self.built_in_value(name).unwrap_or_default()),
            None => Cow::Owned(Value::Unset),
        }
    }

    pub(super) fn text(&self, name: &str) -> Option<Bytes> {
        self.value(name).first().map(<[u8]>::to_vec)
    }

    pub(super) fn has_only_built_in(&self, name: &str) -> bool {
        self.variables.get(name).is_none() && self.built_in_value(name).is_some()
    }

    /// The variables that bash keeps itself. They are not stored, so they never hide the host's.
    fn built_in_value(&self, name: &str) -> Option<Value> {
        let calls = || self.frames.iter().rev();
        let machine = std::env::consts::ARCH;
        Some(Value::Text(match name {
            "BASH_SOURCE" => {
                let files = std::iter::once(&self.file).chain(calls().map(|frame| &frame.file));
                return Some(Value::list(files.take(self.frames.len()).map(|file| file.to_vec())));
            }
            "FUNCNAME" if self.variables.is_in_function() => {
                return Some(Value::list(calls().map(|frame| frame.name.clone())));
            }
            "BASH_VERSINFO" => return Some(Value::list(["5", "1", "0", "1", "release"].map(Bytes::from))),
            "PIPESTATUS" => return Some(Value::list(self.children.pipeline_statuses.iter().map(decimal))),
            // Scripts pick their bash branch by these two.
            "BASH_VERSION" => b"5.1.0(1)-release".into(),
            "BASH" => b"/bin/bash".into(),
            "BASHPID" => decimal(std::process::id()),
            "PPID" => decimal(getppid()),
            "UID" | "EUID" => decimal(geteuid()),
            "GID" => decimal(getegid()),
            "LINENO" => decimal(self.line),
            "OPTIND" => decimal(1),
            "RANDOM" => decimal(RandomState::new().hash_one(std::process::id()) % 32768),
            "EPOCHSECONDS" => decimal(std::time::UNIX_EPOCH.elapsed().ok()?.as_secs()),
            "HOSTNAME" => path_bytes(gethostname().ok()?.into()),
            "HOSTTYPE" => machine.into(),
            "MACHTYPE" => format!("{machine}-pc-linux-gnu").into(),
            "OSTYPE" => b"linux-gnu".into(),
            _ => return None,
        }))
    }

    fn key(&mut self, name: &str, subscript: &[u8]) -> Outcome<Key> {
        if matches!(*self.value(name), Value::Associative(_)) {
            return Ok(Key::Name(subscript.to_vec()));
        }
        let index = self.calculate(subscript)?;
        Ok(Key::Index(if index < 0 { index + self.value(name).next_index() } else { index }))
    }

    fn element_at(&self, name: &str, key: &Key) -> Option<Bytes> {
        match (&*self.value(name), key) {
            (Value::Associative(items), Key::Name(key)) => items.get(key).cloned(),
            (Value::Indexed(items), Key::Index(index)) => items.get(index).cloned(),
            (value, Key::Index(0)) => value.first().map(<[u8]>::to_vec),
            _ => None,
        }
    }

    pub(super) fn element(&mut self, name: &str, subscript: Option<&[u8]>) -> Outcome<Option<Bytes>> {
        let Some(subscript) = subscript else { return Ok(self.text(name)) };
        let key = self.key(name, subscript)?;
        Ok(self.element_at(name, &key))
    }

    pub(super) fn writable(&mut self, name: &str) -> Outcome<&mut Variable> {
        let name = self.resolve(name);
        if self.variables.get(&name).is_some_and(|variable| variable.is_read_only) {
            return Err(self.abandon(format_args!("{name} is read-only")));
        }
        Ok(self.variables.entry(&name))
    }

    pub(super) fn assign(&mut self, name: &str, value: Bytes) -> Outcome<()> {
        self.assign_element(name, None, value, false)
    }

    /// Assigns to a `name` or `name[subscript]` that a builtin was given.
    pub(super) fn assign_target(&mut self, target: &[u8], value: Bytes) -> Outcome<()> {
        let (name, subscript) = split_target(target).ok_or_else(|| self.bad_name(target))?;
        self.assign_element(name, subscript, value, false)
    }

    pub(super) fn bad_name(&self, text: &[u8]) -> super::Flow {
        self.abandon(format_args!("`{}` is not a variable's name", shown(text)))
    }

    pub(super) fn assign_element(
        &mut self,
        name: &str,
        subscript: Option<&[u8]>,
        mut value: Bytes,
        is_append: bool,
    ) -> Outcome<()> {
        let key = match subscript {
            Some(subscript) => self.key(name, subscript)?,
            None if matches!(*self.value(name), Value::Associative(_)) => Key::Name(decimal(0)),
            None => Key::Index(0),
        };
        let before = if is_append { self.element_at(name, &key).unwrap_or_default() } else { Bytes::new() };
        if self.writable(name)?.is_integer {
            value = decimal(self.calculate(&before)?.wrapping_add(self.calculate(&value)?));
        } else if is_append {
            value.splice(..0, before);
        }
        self.check_size(value.len(), 1)?;
        self.charge(name.len() + subscript.map_or(0, <[u8]>::len) + value.len())?;
        let exports_all = self.is_on("allexport");
        let variable = self.writable(name)?;
        variable.is_exported |= exports_all;
        if variable.is_lower_case {
            value.make_ascii_lowercase();
        } else if variable.is_upper_case {
            value.make_ascii_uppercase();
        }
        if subscript.is_some() {
            variable.value.make_array();
        }
        match (&mut variable.value, key) {
            (Value::Associative(items), Key::Name(key)) => drop(items.insert(key, value)),
            (Value::Indexed(items), Key::Index(index @ 0..)) => drop(items.insert(index, value)),
            (Value::Indexed(_), _) => return Err(self.abandon(format_args!("{name}: the subscript is out of range"))),
            (other, _) => *other = Value::Text(value),
        }
        Ok(())
    }

    pub(super) fn assign_array(&mut self, name: &str, elements: Elements, is_append: bool) -> Outcome<()> {
        let value = &mut self.writable(name)?.value;
        let is_associative = matches!(value, Value::Associative(_));
        if !is_append {
            *value = if is_associative { Value::Associative(BTreeMap::new()) } else { Value::Unset };
        }
        value.make_array();
        let mut index = value.next_index();
        let mut elements = elements.into_iter();
        while let Some((subscript, item)) = elements.next() {
            let (subscript, item) = match subscript {
                Some(key) if is_associative => (key, item),
                None if is_associative => (item, elements.next().unwrap_or_default().1),
                Some(expression) => {
                    index = self.calculate(&expression)?;
                    (decimal(index), item)
                }
                None => (decimal(index), item),
            };
            self.assign_element(name, Some(&subscript), item, false)?;
            index = index.saturating_add(1);
        }
        Ok(())
    }

    pub(super) fn assign_list(&mut self, name: &str, items: Vec<Bytes>) -> Outcome<()> {
        self.assign_array(name, items.into_iter().map(|item| (None, item)).collect(), false)
    }

    pub(super) fn remove_element(&mut self, name: &str, subscript: &[u8]) -> Outcome<()> {
        let key = self.key(name, subscript)?;
        match (&mut self.writable(name)?.value, key) {
            (Value::Associative(items), Key::Name(key)) => drop(items.remove(&key)),
            (Value::Indexed(items), Key::Index(index)) => drop(items.remove(&index)),
            (other, Key::Index(0)) => *other = Value::Unset,
            _ => {}
        }
        Ok(())
    }
}
