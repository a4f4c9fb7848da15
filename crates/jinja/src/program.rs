//! Templates and lone expressions, ready to run on any thread.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::builtins::{Filter, Global};
use crate::render::Renderer;
use crate::tree::{Expr, Slot, Statement};
use crate::{Dict, Result, Value, compile};

pub struct Template {
    pub(crate) root: Root,
    pub(crate) body: Vec<Statement>,
    pub sections: Vec<Section>,
    pub generation_blocks: GenerationBlocks,
}

pub struct Expression {
    pub(crate) root: Root,
    pub(crate) tree: Expr,
}

/// The outermost scope. It has a slot for each name that no other scope has.
pub(crate) struct Root {
    pub names: HashMap<Box<str>, Slot>,
    pub globals: Vec<(Slot, Global)>,
    pub slots: usize,
}

/// One of a template's outermost statements, with the outermost variables that it uses.
#[derive(Default)]
pub struct Section {
    pub reads: BTreeSet<String>,
    pub sets: BTreeSet<String>,
    /// `name`, if the statement is `{% if name %}` with no other branch.
    pub guard: Option<String>,
}

/// Which `{% generation %}` blocks a template has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GenerationBlocks {
    None,
    Direct,
    /// One lies within a macro or the like, whose text reaches the output later, or never.
    Captured,
}

/// Is told where a rendering is. `written` is the output's length, which stands still within a macro or a block's `set`.
pub trait Observer {
    /// A loop's pass over a dict begins. The answer is whether its end is wanted.
    fn begin_pass(&mut self, item: &Dict, written: usize) -> bool;

    fn end_pass(&mut self, written: usize);

    /// A `{% generation %}` block has made `text`. The answer is what to write in its place.
    fn generation(&mut self, text: &str, written: usize) -> Option<String>;
}

impl Observer for () {
    fn begin_pass(&mut self, _: &Dict, _: usize) -> bool {
        false
    }

    fn end_pass(&mut self, _: usize) {}

    fn generation(&mut self, _: &str, _: usize) -> Option<String> {
        None
    }
}

impl Template {
    pub fn new(source: &str) -> Result<Self> {
        compile::template(source)
    }

    pub fn has_variable(&self, name: &str) -> bool {
        self.root.names.contains_key(name)
    }

    /// Adds to `output`, up to `max_bytes`. Of two variables with one name, the later counts.
    pub fn render<'a, 'n>(
        &'a self,
        variables: impl IntoIterator<Item = (&'n str, Value<'a>)>,
        output: String,
        max_bytes: usize,
        observer: &mut dyn Observer,
    ) -> Result<String> {
        Renderer::new(self.root.variables(variables), output, max_bytes, observer).render(&self.body)
    }
}

impl Expression {
    /// It may use `filters` beside Jinja's own.
    pub fn new(source: &str, filters: &[(&str, Filter)]) -> Result<Self> {
        compile::expression(source, filters)
    }

    pub fn evaluate<'a, 'n>(&'a self, variables: impl IntoIterator<Item = (&'n str, Value<'a>)>) -> Result<Value<'a>> {
        Renderer::new(self.root.variables(variables), String::new(), 0, &mut ()).evaluate(&self.tree)
    }
}

impl Root {
    fn variables<'a, 'n>(&self, given: impl IntoIterator<Item = (&'n str, Value<'a>)>) -> Vec<Value<'a>> {
        let mut values = Vec::new();
        values.resize_with(self.slots, Value::default);
        for &(slot, global) in &self.globals {
            values[slot] = Value::Global(global);
        }
        for (name, value) in given {
            if let Some(&slot) = self.names.get(name) {
                values[slot] = value;
            }
        }
        values
    }
}
