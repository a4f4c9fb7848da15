//! Evaluates expressions.

use super::{Made, Renderer};
use crate::builtins::Test;
use crate::operators::{Arithmetic, Comparison, negate};
use crate::tree::Expr;
use crate::{Dict, Error, Result, Value};

impl<'a> Renderer<'a, '_> {
    /// A variable or a literal text needs no call.
    #[inline(always)]
    pub fn evaluate(&mut self, expr: &'a Expr) -> Result<Value<'a>> {
        match expr {
            Expr::Variable(variable) => Ok(self.variable(*variable).clone()),
            Expr::Str(text) => Ok(Value::Str(text)),
            _ => self.evaluate_any(expr),
        }
    }

    fn evaluate_any(&mut self, expr: &'a Expr) -> Result<Value<'a>> {
        match expr {
            Expr::Variable(variable) => Ok(self.variable(*variable).clone()),
            Expr::Str(text) => Ok(Value::Str(text)),
            Expr::Undefined => Ok(Value::Undefined),
            Expr::None => Ok(Value::None),
            &Expr::Bool(flag) => Ok(Value::Bool(flag)),
            &Expr::Int(integer) => Ok(integer.into()),
            &Expr::Float(float) => Ok(Value::Float(float)),
            Expr::List(items) => Value::list(self.evaluate_all(items)?),
            Expr::Tuple(items) => Value::tuple(self.evaluate_all(items)?),
            Expr::Dict(entries) => self.dict(entries),
            Expr::Macro(definition) => Ok(Value::Macro(self.closure(definition))),
            Expr::Attribute(owner, name) => self.inspect(owner, |owner| owner.attribute(name))?,
            Expr::Get(owner, name) => {
                self.inspect(owner, |owner| Ok(owner.to_dict()?.field(name).cloned().unwrap_or(Value::None)))?
            }
            Expr::Item(operands) => self.evaluate(&operands[0])?.item(&self.evaluate(&operands[1])?, &self.budget),
            Expr::Slice(operands) => self.slice(operands),
            Expr::Negate(operand) => negate(&self.evaluate(operand)?),
            Expr::Arithmetic(operator, operands) => {
                operator.apply(&self.evaluate(&operands[0])?, &self.evaluate(&operands[1])?, &self.budget)
            }
            Expr::Sum(terms) => self.sum(terms).map(|sum| self.value_of(sum)),
            Expr::Concat(_) => {
                let start = self.output.len();
                self.write(expr)?;
                Ok(self.take_text(start))
            }
            Expr::And(terms) => self.first_that_is(false, terms),
            Expr::Or(terms) => self.first_that_is(true, terms),
            Expr::Not(_) | Expr::Compare(..) | Expr::IsOneOf(..) | Expr::Test(..) => self.holds(expr).map(Value::Bool),
            Expr::If(choice) => {
                let [condition, one, other] = &**choice;
                let chosen = if self.holds(condition)? { one } else { other };
                self.evaluate(chosen)
            }
            Expr::Filter(filter, call) => self.filter(*filter, call),
            Expr::Method(method, name, call) => self.method(*method, name, call),
            Expr::Call(call) => self.call(call).map(|result| self.value_of(result)),
            Expr::Refused(cause) => Err(Error::invalid(cause)),
        }
    }

    /// Whether an expression is true.
    pub(super) fn holds(&mut self, expr: &'a Expr) -> Result<bool> {
        match expr {
            &Expr::Bool(flag) => Ok(flag),
            Expr::Not(operand) => Ok(!self.holds(operand)?),
            Expr::And(terms) => Ok(!self.has_one_that_is(false, terms)?),
            Expr::Or(terms) => self.has_one_that_is(true, terms),
            Expr::IsOneOf(operand, candidates) => {
                self.inspect(operand, |value| candidates.iter().any(|candidate| value.is_text(candidate)))
            }
            Expr::Compare(first, links) => self.compare(first, links),
            Expr::Test(Test::Plain(test), call) if call.arguments.is_empty() => self.inspect(&call.subject, test),
            Expr::Test(test, call) => self.test(*test, call),
            _ => self.inspect(expr, Value::is_true),
        }
    }

    /// Looks at an expression's value. A variable's, or that of its field, is not cloned for that.
    #[inline(always)]
    pub(super) fn inspect<T>(&mut self, expr: &'a Expr, look: impl FnOnce(&Value<'a>) -> T) -> Result<T> {
        let evaluated;
        let value = match expr {
            Expr::Variable(variable) => self.variable(*variable),
            Expr::Attribute(owner, name) if let Some(dict) = self.dict_in(owner) => {
                dict.field(name).unwrap_or(&Value::Undefined)
            }
            Expr::Get(owner, name) if let Some(dict) = self.dict_in(owner) => dict.field(name).unwrap_or(&Value::None),
            _ => {
                evaluated = self.evaluate_any(expr)?;
                &evaluated
            }
        };
        Ok(look(value))
    }

    /// The dict that an expression names, if it is only a variable.
    #[inline]
    fn dict_in(&self, expr: &Expr) -> Option<&Dict<'a>> {
        match expr {
            Expr::Variable(variable) if let Value::Dict(dict) = self.variable(*variable) => Some(dict),
            _ => None,
        }
    }

    #[inline]
    fn has_one_that_is(&mut self, truth: bool, terms: &'a [Expr]) -> Result<bool> {
        for term in terms {
            if self.holds(term)? == truth {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Or else the last.
    fn first_that_is(&mut self, truth: bool, terms: &'a [Expr]) -> Result<Value<'a>> {
        let mut value = Value::Undefined;
        for term in terms {
            value = self.evaluate(term)?;
            if value.is_true() == truth {
                break;
            }
        }
        Ok(value)
    }

    #[inline(never)]
    fn compare(&mut self, first: &'a Expr, links: &'a [(Comparison, Expr)]) -> Result<bool> {
        let mut left = self.evaluate(first)?;
        for (comparison, right) in links {
            let right = self.evaluate(right)?;
            if !comparison.holds(&left, &right, &self.budget)? {
                return Ok(false);
            }
            left = right;
        }
        Ok(true)
    }

    /// Plain strings are joined in the output, for as long as the terms are such.
    pub(super) fn sum(&mut self, terms: &'a [Expr]) -> Result<Made<'a>> {
        let start = self.output.len();
        let mut terms = terms.iter().enumerate();
        let mut sum = loop {
            let Some((index, term)) = terms.next() else { return Ok(Made::Written { start }) };
            match self.evaluate(term)? {
                Value::Str(text) => self.push(text)?,
                Value::String(text) => self.push(&text)?,
                first if index == 0 => break first,
                other => break Arithmetic::Add.apply(&self.take_text(start), &other, &self.budget)?,
            }
        };
        for (_, term) in terms {
            sum = Arithmetic::Add.apply(&sum, &self.evaluate(term)?, &self.budget)?;
        }
        Ok(Made::Value(sum))
    }

    #[inline(never)]
    fn evaluate_all(&mut self, exprs: &'a [Expr]) -> Result<Vec<Value<'a>>> {
        self.budget.items(exprs.len() + 2)?;
        let mut values = Vec::with_capacity(exprs.len());
        for expr in exprs {
            values.push(self.evaluate(expr)?);
        }
        Ok(values)
    }

    #[inline(never)]
    fn dict(&mut self, entries: &'a [(Expr, Expr)]) -> Result<Value<'a>> {
        let entries = entries.iter().map(|(key, value)| Ok((self.evaluate(key)?, self.evaluate(value)?)));
        Ok(Dict::new(entries.collect::<Result<_>>()?, &self.budget)?.into())
    }

    #[inline(never)]
    fn slice(&mut self, [sliced, start, stop, step]: &'a [Expr; 4]) -> Result<Value<'a>> {
        let sliced = self.evaluate(sliced)?;
        let mut bound = |expr| self.evaluate(expr)?.optional_i64();
        sliced.slice(bound(start)?, bound(stop)?, bound(step)?, &self.budget)
    }
}
