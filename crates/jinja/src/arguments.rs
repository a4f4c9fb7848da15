//! The arguments of one call.

use smallvec::SmallVec;

use crate::{Error, Result, Value};

#[derive(Clone, Default)]
pub struct Arguments<'a> {
    pub(crate) positional: SmallVec<[Value<'a>; 3]>,
    /// Each name is a string.
    pub(crate) named: Vec<(Value<'a>, Value<'a>)>,
}

impl<'a> Arguments<'a> {
    /// Matches them with a function's parameters, as Python does. One that is not given is undefined.
    #[inline]
    pub fn bind<const N: usize>(&self, parameters: [&str; N]) -> Result<[&Value<'a>; N]> {
        if self.positional.len() > N {
            return Err(Error::invalid("there are too many arguments"));
        }
        let mut bound = std::array::from_fn(|index| self.positional.get(index).unwrap_or(&Value::Undefined));
        for (name, value) in &self.named {
            let index = parameters.iter().position(|&parameter| name.is_text(parameter));
            match index {
                Some(index) if index >= self.positional.len() => bound[index] = value,
                _ => return Err(unexpected(name)),
            }
        }
        Ok(bound)
    }

    /// Those that a filter such as `map` passes on.
    pub(crate) fn after(&self, count: usize) -> Self {
        Self { positional: self.positional.iter().skip(count).cloned().collect(), named: self.named.clone() }
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &Value<'a>> {
        self.positional.iter().chain(self.named.iter().map(|(_, value)| value))
    }
}

pub(crate) fn unexpected(name: &Value) -> Error {
    Error::invalid(format!("the argument `{name}` is unknown, or given twice"))
}
