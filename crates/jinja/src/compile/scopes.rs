//! Gives each variable a slot, by Jinja2's rules of scope.
//!
//! One of those is left out. Where a scope sets a variable before it reads it, Jinja2 hides the outer one even from the
//! inner scopes that run earlier.

use foldhash::{HashMap, HashMapExt};

use crate::builtins::Global;
use crate::program::{Root, Section};
use crate::tree::{Slot, Variable};

#[derive(Clone, Copy, Default)]
pub(super) struct Binding {
    pub slot: Slot,
    pub is_read: bool,
    /// Whether it is read for more than its nearsighted attributes, if it is `loop`.
    pub is_read_whole: bool,
    /// Whether every way to the present statement sets it.
    is_set: bool,
    is_read_unset: bool,
}

struct Scope<'s> {
    bindings: HashMap<&'s str, Binding>,
    /// How many macros it lies within.
    level: usize,
    /// The names that have become set, in order.
    newly_set: Vec<&'s str>,
}

pub(super) struct Scopes<'s> {
    /// Outermost first.
    open: Vec<Scope<'s>>,
    /// How many slots the template has so far, and each open macro.
    slots: Vec<usize>,
    pub section: Section,
}

impl<'s> Scopes<'s> {
    pub fn new() -> Self {
        let mut scopes = Self { open: Vec::new(), slots: vec![0], section: Section::default() };
        scopes.open();
        scopes
    }

    pub fn into_root(self) -> Root {
        let names =
            HashMap::from_iter(self.open[0].bindings.iter().map(|(&name, binding)| (name.into(), binding.slot)));
        let globals =
            self.open[0].bindings.iter().filter_map(|(name, binding)| Some((binding.slot, Global::named(name)?)));
        Root { globals: globals.collect(), names, slots: self.slots[0] }
    }

    pub fn open(&mut self) {
        self.open.push(Scope { bindings: HashMap::new(), level: self.level(), newly_set: Vec::new() });
    }

    /// Gives the variables that the scope inherits.
    pub fn close(&mut self) -> Vec<(Slot, Variable)> {
        let scope = self.open.pop().expect("a scope is open");
        let inherited = scope.bindings.into_iter().filter(|(_, binding)| binding.is_read_unset);
        inherited.map(|(name, binding)| (binding.slot, self.read(name))).collect()
    }

    pub fn open_macro(&mut self) {
        self.slots.push(0);
    }

    /// Gives the number of its slots.
    pub fn close_macro(&mut self) -> usize {
        self.slots.pop().expect("a macro is open")
    }

    /// A slot that has no name.
    pub fn new_slot(&mut self) -> Slot {
        let level = self.level();
        self.new_slot_at(level)
    }

    /// Makes a name the innermost scope's own. That must come before any use of it there.
    pub fn declare(&mut self, name: &'s str) {
        self.binding_in(self.open.len() - 1, name);
    }

    pub fn has(&self, name: &str) -> bool {
        self.innermost().bindings.contains_key(name)
    }

    pub fn binding(&self, name: &str) -> Binding {
        self.innermost().bindings[name]
    }

    pub fn set(&mut self, name: &'s str) -> Slot {
        let index = self.open.len() - 1;
        if index == 0 {
            self.section.sets.insert(name.into());
        }
        let binding = self.binding_in(index, name);
        let slot = binding.slot;
        if !std::mem::replace(&mut binding.is_set, true) {
            self.open[index].newly_set.push(name);
        }
        slot
    }

    pub fn read(&mut self, name: &'s str) -> Variable {
        self.read_as(name, true)
    }

    pub fn read_as(&mut self, name: &'s str, is_whole: bool) -> Variable {
        let index = self.open.iter().rposition(|scope| scope.bindings.contains_key(name)).unwrap_or(0);
        if index == 0 {
            self.section.reads.insert(name.into());
        }
        let levels_out = self.level() - self.open[index].level;
        let binding = self.binding_in(index, name);
        binding.is_read = true;
        binding.is_read_whole |= is_whole;
        binding.is_read_unset |= !binding.is_set;
        Variable { levels_out, slot: binding.slot }
    }

    /// Where a branch begins, for [`Scopes::leave_branch`].
    pub fn enter_branch(&self) -> usize {
        self.innermost().newly_set.len()
    }

    /// What the branch has set is not sure to be set after it.
    pub fn leave_branch(&mut self, entry: usize) {
        let scope = self.open.last_mut().expect("a scope is open");
        for name in scope.newly_set.drain(entry..) {
            scope.bindings.get_mut(name).expect("it has been set").is_set = false;
        }
    }

    fn innermost(&self) -> &Scope<'s> {
        self.open.last().expect("a scope is open")
    }

    fn level(&self) -> usize {
        self.slots.len() - 1
    }

    fn new_slot_at(&mut self, level: usize) -> Slot {
        self.slots[level] += 1;
        self.slots[level] - 1
    }

    fn binding_in(&mut self, index: usize, name: &'s str) -> &mut Binding {
        if !self.open[index].bindings.contains_key(name) {
            let slot = self.new_slot_at(self.open[index].level);
            self.open[index].bindings.insert(name, Binding { slot, ..Binding::default() });
        }
        self.open[index].bindings.get_mut(name).expect("it is there now")
    }
}
