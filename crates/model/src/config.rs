//! `config.json`, with getters that fail with the key's name.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokenmill_record::json;

/// The error is the cause, to which the caller adds the file.
pub(crate) type Result<T> = std::result::Result<T, String>;

const MAX_SIZE: usize = 0xff_ffff;

#[derive(Clone, Debug, Default)]
pub(crate) struct Config {
    pub fields: Map<String, Value>,
    /// The values that the family's class in transformers has for absent keys.
    pub defaults: Map<String, Value>,
}

impl Config {
    pub fn new(fields: Map<String, Value>) -> Self {
        Self { fields, defaults: Map::new() }
    }

    pub fn parse(text: &str) -> Result<Self> {
        json::parse_settings(text).map(Self::new).map_err(|error| format!("this is not a JSON object: {error}"))
    }

    /// A key that is absent or null has its default, if there is one.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let own = self.fields.get(key).filter(|value| !value.is_null());
        parse_value(key, own.or(self.defaults.get(key)))
    }

    /// For a setting that null turns off. Only an absent key has its default.
    pub fn nullable<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        parse_value(key, self.fields.get(key).or(self.defaults.get(key)))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| format!("`{key}` is missing"))
    }

    /// The object at a key, which is empty if there is none.
    pub fn section(&self, key: &str) -> Result<Self> {
        Ok(Self::new(self.get(key)?.unwrap_or_default()))
    }

    /// A copy in which each key that is absent has the value of its other name.
    pub fn with_aliases(&self, aliases: &[(&str, &str)]) -> Self {
        let mut config = self.clone();
        for &(key, alias) in aliases {
            if let Some(value) = self.fields.get(alias) {
                config.fields.entry(key).or_insert_with(|| value.clone());
            }
        }
        config
    }

    /// A copy without keys that a family's class does not read.
    pub fn without(&self, keys: &[&str]) -> Self {
        let mut config = self.clone();
        config.fields.retain(|key, _| !keys.contains(&key.as_str()));
        config
    }

    /// It is false unless it is set.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        usable_size(key, self.require(key)?)
    }

    pub fn positive(&self, key: &str) -> Result<f32> {
        match self.require(key)? {
            number if number > 0.0 => Ok(number),
            number => Err(format!("`{key}` is {number}, and must be above 0")),
        }
    }

    /// Null turns it off.
    pub fn soft_cap(&self, key: &str) -> Result<Option<f32>> {
        self.nullable::<Value>(key)?.map(|_| self.positive(key)).transpose()
    }
}

pub(crate) fn usable_size(key: &str, size: usize) -> Result<usize> {
    if (1..=MAX_SIZE).contains(&size) { Ok(size) } else { Err(format!("`{key}` is {size}, which is not a valid size")) }
}

fn parse_value<T: DeserializeOwned>(key: &str, value: Option<&Value>) -> Result<Option<T>> {
    let Some(value) = value else { return Ok(None) };
    serde::Deserialize::deserialize(value).map_err(|error| format!("`{key}`: {error}"))
}
