//! Runs `for` loops.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::{Flow, Renderer};
use crate::builtins::{Global, range};
use crate::tree::{Expr, For};
use crate::value::{List, ListKind, Loop, Object, Passes};
use crate::{Result, Value};

impl<'a> Renderer<'a, '_> {
    #[inline(never)]
    pub(super) fn run_loop(&mut self, code: &'a For) -> Result<Flow> {
        let mut passes = self.passes(&code.items)?;
        // The filter sees what earlier passes have set, unless `loop` may be asked about other passes.
        let mut filter = code.filter.as_ref();
        if let Some(filter) = filter.take_if(|_| code.looks_ahead) {
            passes = self.filtered(code, filter, &passes)?;
        }
        let state = code.state.map(|slot| {
            let state = Rc::new(Object::Loop(self.loop_state(code, &passes)));
            self.set(slot, Value::Object(state.clone()));
            state
        });

        let mut index = 0;
        // In Jinja2, `else` runs unless some pass has reached the end of the body.
        let mut has_whole_pass = false;
        for position in 0..passes.count() {
            self.budget.steps(code.steps)?;
            let item = passes.item(position);
            let dict = if let Value::Dict(dict) = &item { Some(dict.clone()) } else { None };
            self.assign(&code.target, item)?;
            if let Some(filter) = filter
                && !self.holds(filter)?
            {
                continue;
            }
            if let Some(Object::Loop(state)) = state.as_deref() {
                state.index.set(index);
            }
            index += 1;
            let is_observed = dict.is_some_and(|dict| self.observer.begin_pass(&dict, self.written()));
            let flow = self.run_scope(&code.body)?;
            if is_observed {
                self.observer.end_pass(self.written());
            }
            has_whole_pass |= flow == Flow::Next;
            if flow == Flow::Break {
                break;
            }
        }
        if has_whole_pass { Ok(Flow::Next) } else { self.run_scope(&code.otherwise) }
    }

    fn passes(&mut self, items: &'a Expr) -> Result<Passes<'a>> {
        if let Expr::Call(call) = items
            && let Expr::Variable(callee) = call.subject
            && let Value::Global(Global::Range) = self.variable(callee)
        {
            return range(&self.arguments(call)?);
        }
        self.evaluate(items)?.iterate(&self.budget).map(Passes::Items)
    }

    fn filtered(&mut self, code: &'a For, filter: &'a Expr, passes: &Passes<'a>) -> Result<Passes<'a>> {
        let mut kept = Vec::new();
        for position in 0..passes.count() {
            self.budget.steps(code.steps)?;
            self.assign(&code.target, passes.item(position))?;
            if self.holds(filter)? {
                kept.push(passes.item(position));
            }
        }
        Ok(Passes::Items(Rc::new(List::new(ListKind::List, kept)?)))
    }

    fn loop_state(&self, code: &For, passes: &Passes<'a>) -> Loop<'a> {
        let depth = code.depth.and_then(|slot| self.slots[self.base + slot].as_i64());
        Loop {
            passes: passes.clone(),
            index: Cell::new(0),
            watched: RefCell::default(),
            recursion: depth.and(self.frames.last()).map(|frame| frame.closure),
            depth: depth.unwrap_or(0),
        }
    }
}
