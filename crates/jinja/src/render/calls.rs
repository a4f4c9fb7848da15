//! Calls filters, tests, methods, functions and macros.

use std::rc::Rc;

use smallvec::SmallVec;

use super::{Made, Renderer};
use crate::arguments::unexpected;
use crate::builtins::{Filter, Global, Method, Test, apply, from_keys};
use crate::tree::{Argument, Call, Macro, Slot};
use crate::value::{Closure, Object};
use crate::{Arguments, Dict, Error, Result, Value};

/// How deep open calls may lie, in statements and expressions. Each level takes some of the stack.
const MAX_NESTING: usize = 1536;
/// What a call itself counts for.
const CALL_NESTING: usize = 2;

/// An open call of a macro.
pub(super) struct Frame<'a> {
    pub closure: Closure<'a>,
    /// Calls are numbered from 1, and the template is 0.
    number: u32,
    base: usize,
    /// That of the call which defined the macro. `None` for the template.
    outer: Option<usize>,
    nesting: usize,
}

impl<'a> Renderer<'a, '_> {
    #[inline(never)]
    pub(super) fn filter(&mut self, filter: Filter, call: &'a Call) -> Result<Value<'a>> {
        let subject = self.evaluate(&call.subject)?;
        apply(filter, &subject, &self.arguments(call)?, &self.budget)
    }

    #[inline(never)]
    pub(super) fn test(&mut self, test: Test, call: &'a Call) -> Result<bool> {
        let subject = self.evaluate(&call.subject)?;
        test.holds(&subject, &self.arguments(call)?, &self.budget)
    }

    #[inline(never)]
    pub(super) fn method(&mut self, method: Option<Method>, name: &str, call: &'a Call) -> Result<Value<'a>> {
        let subject = self.evaluate(&call.subject)?;
        let arguments = self.arguments(call)?;
        match (&subject, method) {
            (Value::Object(object), _) if let Some(result) = self.method_of_object(object, name, &arguments)? => {
                Ok(result)
            }
            (Value::Global(Global::Dict), _) if name == "fromkeys" => from_keys(&subject, &arguments, &self.budget),
            (Value::Object(_), _) | (Value::Dict(_), Some(Method { is_of_dicts: false, .. })) | (_, None) => {
                match subject.attribute(name)? {
                    Value::Undefined => Err(Error::invalid(format!("{} has no method `{name}`", subject.kind()))),
                    callee => self.invoke(&callee, arguments, call).map(|result| self.value_of(result)),
                }
            }
            (_, Some(method)) => Ok(subject.marking(apply(method.code, &subject, &arguments, &self.budget)?)),
        }
    }

    fn method_of_object(
        &mut self,
        object: &Rc<Object<'a>>,
        name: &str,
        arguments: &Arguments<'a>,
    ) -> Result<Option<Value<'a>>> {
        let given = &arguments.positional;
        Ok(Some(match (&**object, name) {
            (Object::Loop(state), "cycle") => {
                let turn = state.index.get().checked_rem(given.len());
                given[turn.ok_or_else(|| Error::invalid("there is nothing to cycle through"))?].clone()
            }
            (Object::Loop(state), "changed") => {
                let now = Value::tuple(given.to_vec())?;
                let before = state.watched.replace(now.clone());
                if before.is_undefined() {
                    self.changed.push(object.clone());
                }
                Value::Bool(!before.equals(&now, &self.budget)?)
            }
            (Object::Cycler { items, position }, "next") => {
                items.items[position.replace((position.get() + 1) % items.items.len())].clone()
            }
            (Object::Cycler { position, .. }, "reset") => {
                position.set(0);
                Value::None
            }
            _ => return Ok(None),
        }))
    }

    pub(super) fn call(&mut self, call: &'a Call) -> Result<Made<'a>> {
        let callee = self.evaluate(&call.subject)?;
        let arguments = self.arguments(call)?;
        self.invoke(&callee, arguments, call)
    }

    fn invoke(&mut self, callee: &Value<'a>, mut arguments: Arguments<'a>, call: &Call) -> Result<Made<'a>> {
        let result =
            match callee {
                Value::Macro(closure) => return self.run_macro(*closure, arguments, call),
                Value::Object(object)
                    if let Object::Loop(state) = &**object
                        && let Some(closure) = state.recursion =>
                {
                    arguments.bind(["iterable"])?;
                    arguments.positional.push(Value::Int(state.depth + 1));
                    return self.run_macro(closure, arguments, call);
                }
                Value::Object(object) if let Object::Joiner { separator, is_used } = &**object => {
                    if is_used.replace(true) { Value::String(separator.clone()) } else { Value::Str("") }
                }
                Value::Function(function) => {
                    arguments.values().try_for_each(|value| self.budget.spell(value))?;
                    function(&arguments)?
                }
                Value::Global(global) => {
                    let result = global.call(arguments, &self.budget)?;
                    if let (Global::Namespace, Value::Object(namespace)) = (global, &result) {
                        self.changed.push(namespace.clone());
                    }
                    result
                }
                _ => return Err(callee.is_not("a function or a macro")),
            };
        Ok(Made::Value(result))
    }

    #[inline]
    pub(super) fn arguments(&mut self, call: &'a Call) -> Result<Arguments<'a>> {
        let mut arguments = Arguments::default();
        for argument in &call.arguments {
            self.add_argument(argument, &mut arguments)?;
        }
        Ok(arguments)
    }

    fn add_argument(&mut self, argument: &'a Argument, arguments: &mut Arguments<'a>) -> Result<()> {
        match argument {
            Argument::Positional(value) => arguments.positional.push(self.evaluate(value)?),
            Argument::Named(name, value) => arguments.named.push((Value::Str(name), self.evaluate(value)?)),
            Argument::Spread(items) => {
                arguments.positional.extend(self.evaluate(items)?.all_items(&self.budget)?.items.iter().cloned());
            }
            Argument::SpreadNamed(entries) => {
                for (name, value) in self.evaluate(entries)?.to_dict()?.entries() {
                    self.budget.steps(1)?;
                    name.to_str()?;
                    arguments.named.push((name.clone(), value.clone()));
                }
            }
        }
        Ok(())
    }

    pub(super) fn closure(&self, definition: &'a Macro) -> Closure<'a> {
        Closure { definition, call: self.frames.last().map_or(0, |frame| frame.number) }
    }

    /// Where the variables begin of the call that lies so many macros out.
    pub(super) fn outer_base(&self, levels_out: usize) -> usize {
        let innermost = self.frames.len() - 1;
        let outer = (0..levels_out).try_fold(innermost, |index, _| self.frames[index].outer);
        outer.map_or(0, |index| self.frames[index].base)
    }

    fn run_macro(&mut self, closure: Closure<'a>, arguments: Arguments<'a>, call: &Call) -> Result<Made<'a>> {
        let definition = closure.definition;
        self.budget.steps(definition.steps)?;
        self.budget.read_bytes(definition.slots * size_of::<Value>())?;
        let caller_base = self.base;
        self.open_frame(closure, call.nesting)?;
        self.bind(definition, arguments)?;
        let start = self.output.len();
        self.run_captured(&definition.body)?.outside_loops()?;
        self.frames.pop();
        self.slots.truncate(self.base);
        self.base = caller_base;
        if call.autoescapes {
            return Ok(Made::Value(Value::Markup(self.output.split_off(start).into())));
        }
        Ok(Made::Written { start })
    }

    fn open_frame(&mut self, closure: Closure<'a>, nesting: usize) -> Result<()> {
        let nesting = self.frames.last().map_or(0, |caller| caller.nesting) + nesting + CALL_NESTING;
        if nesting > MAX_NESTING {
            return Err(Error::invalid(format!(
                "its macros' calls are over the limit of {MAX_NESTING} levels of code"
            )));
        }
        let outer = match self.frames.binary_search_by_key(&closure.call, |frame| frame.number) {
            Ok(index) => Some(index),
            Err(_) if closure.call == 0 => None,
            Err(_) => return Err(Error::invalid("a macro is called after the one that defined it has ended")),
        };
        self.calls_made += 1;
        self.base = self.slots.len();
        self.slots.resize_with(self.base + closure.definition.slots, Value::default);
        self.frames.push(Frame { closure, number: self.calls_made, base: self.base, outer, nesting });
        Ok(())
    }

    fn bind(&mut self, definition: &'a Macro, Arguments { positional, mut named }: Arguments<'a>) -> Result<()> {
        let mut take = |name: &str| {
            let index = named.iter().position(|(own, _)| own.is_text(name))?;
            Some(named.remove(index).1)
        };
        let mut positional = positional.into_iter();
        let mut missing = SmallVec::<[Slot; 4]>::new();
        for (slot, (name, _)) in definition.parameters.iter().enumerate() {
            match positional.next().or_else(|| take(name)) {
                Some(value) => self.set(slot, value),
                None => missing.push(slot),
            }
        }
        // A default may read any argument that is given.
        for slot in missing {
            let value = self.evaluate(&definition.parameters[slot].1)?;
            self.set(slot, value);
        }
        let caller = take("caller");
        if let Some(slot) = definition.caller {
            self.set(slot, caller.unwrap_or_default());
        }
        match definition.varargs {
            Some(slot) => self.set(slot, Value::tuple(positional.collect())?),
            None if positional.len() > 0 => return Err(Error::invalid("there are too many arguments")),
            None => {}
        }
        match (definition.kwargs, named.first()) {
            (Some(slot), _) => self.set(slot, Dict::new(named, &self.budget)?.into()),
            (None, Some((name, _))) => return Err(unexpected(name)),
            (None, None) => {}
        }
        Ok(())
    }
}
