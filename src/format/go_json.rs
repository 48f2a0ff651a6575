//! JSON as Go's `encoding/json` reads it, since images and login files are tested with Go programs and no others.
//!
//! - A key names a field in any letter case.
//! - Of two keys for one field the later counts, and two objects add up.
//! - `null` and a missing key give the empty value, so a struct needs `#[serde(default)]`.
//! - Bytes that are not UTF-8, and half a surrogate pair, become U+FFFD.
//! - As in Docker's `Cmd` and `Entrypoint`, one string stands for a list.
//!
//! serde has no switch for any of this. A value that no field takes is never decoded.

use std::fmt;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Error, Result};

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let text = String::from_utf8_lossy(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes));
    T::deserialize(Values(vec![serde_json::from_str(&text)?]))
}

/// Whether Go takes `key` for `field`.
pub fn names(key: &str, field: &str) -> bool {
    let fold = |character: char| match character {
        '\u{17f}' => 's',
        '\u{212a}' => 'k',
        _ => character.to_ascii_lowercase(),
    };
    key.chars().map(fold).eq(field.chars().map(fold))
}

/// All that was given for one place, in order.
struct Values<'a>(Vec<&'a RawValue>);

fn is_null(value: &RawValue) -> bool {
    value.get() == "null"
}

impl<'a> Values<'a> {
    /// `null` leaves a string, a number or a struct as it was.
    fn given(&self) -> impl DoubleEndedIterator<Item = &'a RawValue> {
        self.0.iter().copied().filter(|value| !is_null(value))
    }

    /// It empties a list, a map or an optional value.
    fn since_null(mut self) -> Values<'a> {
        Values(self.0.split_off(self.0.iter().rposition(|value| is_null(value)).map_or(0, |position| position + 1)))
    }

    /// The error neither quotes the value, which may be a secret, nor has a line, which would count from the value.
    fn decode<T: Deserialize<'a>>(value: &'a RawValue, expected: &str) -> Result<T> {
        serde_json::from_str(value.get()).map_err(|_| de::Error::custom(format_args!("a value is not {expected}")))
    }

    fn last<T: Deserialize<'a> + Default>(&self, expected: &str) -> Result<T> {
        self.given().next_back().map_or_else(|| Ok(T::default()), |value| Values::decode(value, expected))
    }

    fn members(&self) -> Result<Vec<(String, &'a RawValue)>> {
        let mut members = Vec::new();
        for object in self.given() {
            members.extend(Values::decode::<Members>(object, "an object")?.0);
        }
        Ok(members)
    }
}

impl<'a> Deserializer<'a> for Values<'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.given().next_back().unwrap_or(RawValue::NULL).deserialize_any(visitor)
    }

    fn deserialize_bool<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bool(self.last("true or false")?)
    }

    fn deserialize_i64<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_i64(self.last("a whole number")?)
    }

    fn deserialize_string<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_string(self.last::<Text>("a string")?.0)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        let values = self.since_null();
        if values.0.is_empty() { visitor.visit_none() } else { visitor.visit_some(values) }
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        let items = match self.since_null().0.pop() {
            None => Vec::new(),
            Some(word) if word.get().starts_with('"') => vec![word],
            Some(list) => Values::decode(list, "a list")?,
        };
        visitor.visit_seq(SeqDeserializer::new(items.into_iter().map(|item| Values(vec![item]))))
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        let members = self.since_null().members()?.into_iter();
        visitor.visit_map(MapDeserializer::new(members.map(|(key, value)| (key, Values(vec![value])))))
    }

    fn deserialize_struct<V: Visitor<'a>>(self, _: &str, fields: &'static [&str], visitor: V) -> Result<V::Value> {
        let members = self.members()?;
        let values_of = |&field: &&'static str| {
            let values: Vec<_> = members.iter().filter(|(key, _)| names(key, field)).map(|member| member.1).collect();
            (!values.is_empty()).then_some((field, Values(values)))
        };
        visitor.visit_map(MapDeserializer::new(fields.iter().filter_map(values_of)))
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        i8 i16 i32 i128 u8 u16 u32 u64 u128 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct tuple
        tuple_struct enum identifier
    }
}

impl<'a> IntoDeserializer<'a, Error> for Values<'a> {
    type Deserializer = Values<'a>;

    fn into_deserializer(self) -> Values<'a> {
        self
    }
}

/// An object's members in their order, the repeated ones too.
#[derive(Default)]
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Deserialize<'a> for Members<'a> {
    fn deserialize<D: Deserializer<'a>>(source: D) -> std::result::Result<Members<'a>, D::Error> {
        source.deserialize_map(Members::default())
    }
}

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Members<'a>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut object: A) -> std::result::Result<Members<'a>, A::Error> {
        while let Some((Text(key), value)) = object.next_entry()? {
            self.0.push((key, value));
        }
        Ok(self)
    }
}

/// serde_json takes half a surrogate pair only in a string that is asked for as bytes.
#[derive(Default)]
struct Text(String);

impl<'a> Deserialize<'a> for Text {
    fn deserialize<D: Deserializer<'a>>(source: D) -> std::result::Result<Text, D::Error> {
        source.deserialize_bytes(Text::default())
    }
}

impl Visitor<'_> for Text {
    type Value = Text;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> std::result::Result<Text, E> {
        // Each of the half's three bytes is invalid by itself, and the first is 0xed.
        let piece =
            |it: std::str::Utf8Chunk| it.valid().to_owned() + if it.invalid() == [0xed] { "\u{fffd}" } else { "" };
        Ok(Text(bytes.utf8_chunks().map(piece).collect()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::Serialize;
    use serde_json::json;

    use super::*;

    #[derive(Debug, Default, Deserialize, Serialize)]
    #[serde(default)]
    struct Sample {
        user: String,
        size: i64,
        list: Vec<String>,
        map: BTreeMap<String, String>,
        inner: Option<Box<Sample>>,
    }

    #[test]
    fn documents_are_read_as_go_reads_them() {
        let cases: [(&[u8], _, _); _] = [
            (br#"{"USER": "a"}"#, "/user", json!("a")),
            (br#"{"u\u017fer": "a"}"#, "/user", json!("a")),
            (br#"{"user": "a", "User": "b"}"#, "/user", json!("b")),
            (br#"{"User": "b", "user": "a", "user": null}"#, "/user", json!("a")),
            (br#"{"size": null}"#, "/size", json!(0)),
            (br#"{"list": ["a", null]}"#, "/list", json!(["a", ""])),
            (br#"{"list": ["a", "b"], "List": ["c"]}"#, "/list", json!(["c"])),
            (br#"{"list": ["a"], "List": null}"#, "/list", json!([])),
            (br#"{"list": "a b"}"#, "/list", json!(["a b"])),
            (br#"{"map": {"a": "1", "A": null}, "Map": {"a": "2"}}"#, "/map", json!({"a": "2", "A": ""})),
            (br#"{"inner": {"user": "a"}, "Inner": {"size": 1}}"#, "/inner/user", json!("a")),
            (br#"{"inner": {"user": "a"}, "Inner": null}"#, "/inner", json!(null)),
            (br#"{"user": "a\ud800b\ud83d\ude00"}"#, "/user", json!("a\u{fffd}b\u{1f600}")),
            (b"\xef\xbb\xbf{\"user\": \"caf\xe9\"}\r\n", "/user", json!("caf\u{fffd}")),
            (br#"{"other": [1e999, "\udc00"], "user": "a"}"#, "/user", json!("a")),
            (b"null", "/user", json!("")),
        ];
        for (text, place, expected) in cases {
            let found = serde_json::to_value(parse::<Sample>(text).unwrap()).unwrap();
            assert_eq!(found.pointer(place), Some(&expected), "{}", text.escape_ascii());
        }
    }

    #[test]
    fn a_wrong_type_is_refused_without_its_value() {
        for text in [r#"{"user": 31337}"#, r#"{"size": "31337"}"#, r#"{"list": [31337]}"#, r#""31337""#, "{"] {
            let refusal = parse::<Sample>(text.as_bytes()).unwrap_err().to_string();
            assert!(!refusal.contains("31337"), "{refusal}");
        }
    }
}
