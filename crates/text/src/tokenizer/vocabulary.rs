//! The tokens and the merges of `tokenizer.json`. They are nearly all of it, so they are not made into values.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub(super) enum Vocabulary<'a> {
    Ids(Vec<(Text<'a>, u32)>),
    /// Unigram's tokens, in the order of their ids.
    Scores(Vec<(Text<'a>, f64)>),
}

/// In the order of their ranks.
#[derive(Serialize)]
pub(super) struct Merges<'a>(pub Vec<Merge<'a>>);

#[derive(Serialize)]
pub(super) struct Merge<'a>(pub Text<'a>, pub Text<'a>);

/// A string that is copied only if it has escapes.
#[derive(Deserialize, Serialize)]
pub(super) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl<'de: 'a, 'a> Deserialize<'de> for Vocabulary<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(VocabularyVisitor)
    }
}

struct VocabularyVisitor;

impl<'de> Visitor<'de> for VocabularyVisitor {
    type Value = Vocabulary<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a vocabulary")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Vocabulary::Ids)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| entries.next_element().transpose()).collect::<Result<_, _>>().map(Vocabulary::Scores)
    }
}

impl Serialize for Vocabulary<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Ids(tokens) => serializer.collect_map(tokens.iter().map(|(token, id)| (token, id))),
            Self::Scores(tokens) => tokens.serialize(serializer),
        }
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Merges<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let lines = Vec::<MergeLine>::deserialize(deserializer)?;
        Ok(Self(lines.into_iter().filter_map(|line| line.0).collect()))
    }
}

/// A pair of tokens. Older files write `"a b"`, and may have a line that names their version.
struct MergeLine<'a>(Option<Merge<'a>>);

impl<'de> Deserialize<'de> for MergeLine<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor).map(Self)
    }
}

struct MergeVisitor;

impl MergeVisitor {
    fn split<'a, 'de, E: de::Error>(
        self,
        line: &'a str,
        keep: impl Fn(&'a str) -> Cow<'de, str>,
    ) -> Result<Option<Merge<'de>>, E> {
        match line.split_once(' ') {
            _ if line.starts_with("#version") => Ok(None),
            Some((left, right)) if !right.contains(' ') => Ok(Some(Merge(Text(keep(left)), Text(keep(right))))),
            _ => Err(E::invalid_value(de::Unexpected::Str(line), &self)),
        }
    }
}

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Option<Merge<'de>>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a merge of two tokens")
    }

    fn visit_borrowed_str<E: de::Error>(self, line: &'de str) -> Result<Self::Value, E> {
        self.split(line, Cow::Borrowed)
    }

    fn visit_str<E: de::Error>(self, line: &str) -> Result<Self::Value, E> {
        self.split(line, |side| Cow::Owned(side.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, sides: A) -> Result<Self::Value, A::Error> {
        let (left, right) = Deserialize::deserialize(de::value::SeqAccessDeserializer::new(sides))?;
        Ok(Some(Merge(left, right)))
    }
}
