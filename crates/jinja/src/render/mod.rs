//! Runs a [`crate::tree`].

mod calls;
mod expressions;
mod loops;

use std::fmt::Write;
use std::rc::Rc;

use calls::Frame;

use crate::tree::{Action, Expr, Scope, Slot, Statement, Target, Variable};
use crate::value::Object;
use crate::{Budget, Cause, Error, Observer, Result, Value};

pub(crate) struct Renderer<'a, 'o> {
    /// The template's variables, and then those of each open call.
    slots: Vec<Value<'a>>,
    /// Where those of the innermost call begin.
    base: usize,
    frames: Vec<Frame<'a>>,
    calls_made: u32,
    /// Its end also holds whatever text is being put together, such as a macro's.
    output: String,
    /// The output's length before the outermost block whose text is not written straight to it.
    capture_start: Option<usize>,
    max_bytes: usize,
    budget: Budget,
    observer: &'o mut dyn Observer,
    /// The objects to clear at the end.
    changed: Vec<Rc<Object<'a>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Next,
    Break,
    Continue,
}

impl Flow {
    fn outside_loops(self) -> Result<()> {
        if self == Self::Next { Ok(()) } else { Err(Error::invalid("`break` or `continue` lies outside a loop")) }
    }
}

impl Drop for Renderer<'_, '_> {
    fn drop(&mut self) {
        self.changed.iter().for_each(|object| object.clear());
    }
}

impl<'a, 'o> Renderer<'a, 'o> {
    pub fn new(slots: Vec<Value<'a>>, output: String, max_bytes: usize, observer: &'o mut dyn Observer) -> Self {
        Self {
            slots,
            base: 0,
            frames: Vec::new(),
            calls_made: 0,
            output,
            capture_start: None,
            max_bytes,
            budget: Budget::new(),
            observer,
            changed: Vec::new(),
        }
    }

    pub fn render(mut self, body: &'a [Statement]) -> Result<String> {
        self.run(body)?.outside_loops()?;
        Ok(std::mem::take(&mut self.output))
    }

    fn run(&mut self, body: &'a [Statement]) -> Result<Flow> {
        for statement in body {
            self.budget.steps(statement.steps)?;
            match self.act(&statement.action) {
                Ok(Flow::Next) => {}
                Ok(flow) => return Ok(flow),
                Err(error) => return Err(error.at(statement.line)),
            }
        }
        Ok(Flow::Next)
    }

    #[inline(always)]
    fn act(&mut self, action: &'a Action) -> Result<Flow> {
        match action {
            Action::Write(expr) => {
                self.write(expr)?;
                self.check_length()?;
            }
            Action::Set(target, expr) => {
                let value = self.evaluate(expr)?;
                self.assign(target, value)?;
            }
            Action::If(branches) => {
                for branch in branches {
                    if self.holds(&branch.condition).map_err(|error| error.at(branch.line))? {
                        return self.run(&branch.body);
                    }
                }
            }
            Action::For(code) => return self.run_loop(code),
            Action::Scoped(scope) => return self.run_scope(scope),
            Action::Capture(scope, slot) => return self.capture(scope, *slot),
            Action::Generation(scope) => return self.generation(scope),
            Action::Do(expr) => drop(self.evaluate(expr)?),
            Action::Break => return Ok(Flow::Break),
            Action::Continue => return Ok(Flow::Continue),
        }
        Ok(Flow::Next)
    }

    #[inline]
    fn run_scope(&mut self, scope: &'a Scope) -> Result<Flow> {
        self.budget.read_bytes(scope.inherited.len() * size_of::<Value>())?;
        for &(slot, hidden) in &scope.inherited {
            self.set(slot, self.variable(hidden).clone());
        }
        self.run(&scope.body)
    }

    /// What the scope writes is left at the output's end.
    fn run_captured(&mut self, scope: &'a Scope) -> Result<Flow> {
        let outer = self.capture_start;
        self.capture_start = Some(self.written());
        let flow = self.run_scope(scope);
        self.capture_start = outer;
        flow
    }

    #[inline(never)]
    fn capture(&mut self, scope: &'a Scope, slot: Slot) -> Result<Flow> {
        let start = self.output.len();
        let flow = self.run_captured(scope)?;
        let text = self.take_text(start);
        self.set(slot, text);
        Ok(flow)
    }

    #[inline(never)]
    fn generation(&mut self, scope: &'a Scope) -> Result<Flow> {
        let start = self.output.len();
        let flow = self.run_captured(scope)?;
        self.budget.new_bytes(self.output.len() - start)?;
        if let Some(text) = self.observer.generation(&self.output[start..], self.written_before(start)) {
            self.output.replace_range(start.., &text);
        }
        self.check_length()?;
        Ok(flow)
    }

    fn written(&self) -> usize {
        self.written_before(self.output.len())
    }

    fn written_before(&self, end: usize) -> usize {
        self.capture_start.unwrap_or(end)
    }

    #[inline]
    fn check_length(&self) -> Result<()> {
        if self.written() > self.max_bytes { Err(Cause::OutputTooLong.into()) } else { Ok(()) }
    }

    /// Writes an expression's text without first making a value of it.
    fn write(&mut self, expr: &'a Expr) -> Result<()> {
        let unwritten = match expr {
            Expr::Str(text) => return self.push(text),
            Expr::Concat(terms) => return terms.iter().try_for_each(|term| self.write(term)),
            Expr::If(choice) => {
                let [condition, one, other] = &**choice;
                let chosen = if self.holds(condition)? { one } else { other };
                return self.write(chosen);
            }
            Expr::Sum(terms) => self.sum(terms)?,
            Expr::Call(call) => self.call(call)?,
            _ => Made::Value(self.evaluate(expr)?),
        };
        match unwritten {
            Made::Written { .. } => Ok(()),
            Made::Value(ref value) if let Some(text) = value.as_str() => self.push(text),
            Made::Value(value) => {
                self.budget.spell(&value)?;
                write!(self.output, "{value}").map_err(Error::invalid)
            }
        }
    }

    #[inline]
    fn push(&mut self, text: &str) -> Result<()> {
        self.budget.new_bytes(text.len())?;
        self.output.push_str(text);
        Ok(())
    }

    fn take_text(&mut self, start: usize) -> Value<'a> {
        let text = Value::copied_text(&self.output[start..]);
        self.output.truncate(start);
        text
    }

    fn value_of(&mut self, made: Made<'a>) -> Value<'a> {
        match made {
            Made::Value(value) => value,
            Made::Written { start } => self.take_text(start),
        }
    }

    #[inline]
    fn variable(&self, variable: Variable) -> &Value<'a> {
        let base = if variable.levels_out == 0 { self.base } else { self.outer_base(variable.levels_out) };
        &self.slots[base + variable.slot]
    }

    #[inline]
    fn set(&mut self, slot: Slot, value: Value<'a>) {
        self.slots[self.base + slot] = value;
    }

    #[inline(always)]
    fn assign(&mut self, target: &'a Target, value: Value<'a>) -> Result<()> {
        match target {
            Target::Slot(slot) => self.set(*slot, value),
            Target::Attribute(namespace, name) => self.set_attribute(namespace, name, value)?,
            Target::Unpacked(targets) => self.unpack(targets, &value)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn set_attribute(&mut self, namespace: &'a Expr, name: &'a str, value: Value<'a>) -> Result<()> {
        let namespace = self.evaluate(namespace)?;
        let Value::Object(object) = &namespace else { return Err(namespace.is_not("a namespace")) };
        let Object::Namespace(attributes) = &**object else { return Err(namespace.is_not("a namespace")) };
        let mut attributes = attributes.borrow_mut();
        match attributes.iter_mut().find(|(own, _)| own.is_text(name)) {
            Some((_, old)) => *old = value,
            None => attributes.push((Value::Str(name), value)),
        }
        Ok(())
    }

    #[inline(never)]
    fn unpack(&mut self, targets: &'a [Target], value: &Value<'a>) -> Result<()> {
        let items = &value.iterate(&self.budget)?.items;
        if items.len() != targets.len() {
            return Err(Error::invalid(format!(
                "expected {} values to unpack, and found {}",
                targets.len(),
                items.len()
            )));
        }
        targets.iter().zip(items).try_for_each(|(target, item)| self.assign(target, item.clone()))
    }
}

/// The result of a sum or a call. Most are text that is about to be written, so it is put together in the output.
enum Made<'a> {
    Value(Value<'a>),
    Written { start: usize },
}
