//! A compiled template. Its names are resolved, and chains such as `a + b + c` or `elif` are flat.

use crate::builtins::{Filter, Method, Test};
use crate::operators::{Arithmetic, Comparison};

/// A place among the variables of one call of a macro, or of the template itself.
pub(crate) type Slot = usize;

#[derive(Clone, Copy)]
pub(crate) struct Variable {
    /// How many macros lie between its use and its scope.
    pub levels_out: usize,
    pub slot: Slot,
}

pub(crate) enum Expr {
    Undefined,
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Str(Box<str>),
    List(Box<[Expr]>),
    Tuple(Box<[Expr]>),
    Dict(Box<[(Expr, Expr)]>),
    Macro(Box<Macro>),
    Variable(Variable),
    /// `value.name` or `value['name']`, which are the same in the sandbox but for methods.
    Attribute(Box<Expr>, Box<str>),
    /// `value.get('name')`, the commonest of calls.
    Get(Box<Expr>, Box<str>),
    Item(Box<[Expr; 2]>),
    /// The value, its start, its stop and its step.
    Slice(Box<[Expr; 4]>),
    Negate(Box<Expr>),
    Arithmetic(Arithmetic, Box<[Expr; 2]>),
    Sum(Box<[Expr]>),
    /// The terms of `~`.
    Concat(Box<[Expr]>),
    Not(Box<Expr>),
    And(Box<[Expr]>),
    Or(Box<[Expr]>),
    /// As in `a < b <= c`.
    Compare(Box<Expr>, Box<[(Comparison, Expr)]>),
    /// `value == 'a'` or `value in ['a', 'b']`, the commonest of conditions.
    IsOneOf(Box<Expr>, Box<[Box<str>]>),
    /// The condition, the value where it holds, and the other.
    If(Box<[Expr; 3]>),
    Filter(Filter, Box<Call>),
    Test(Test, Box<Call>),
    /// A method's name, with its code if strings, lists or dicts have it.
    Method(Option<Method>, Box<str>, Box<Call>),
    Call(Box<Call>),
    /// Such as an unknown filter. As in Jinja2, that is an error only if it is reached.
    Refused(Box<str>),
}

pub(crate) struct Call {
    /// What is called, filtered or tested.
    pub subject: Expr,
    pub arguments: Vec<Argument>,
    /// How deep the call lies in its macro.
    pub nesting: usize,
    /// Within `{% autoescape true %}`, what a macro writes is markup.
    pub autoescapes: bool,
}

pub(crate) enum Argument {
    Positional(Expr),
    Named(Box<str>, Expr),
    /// `*items`
    Spread(Expr),
    /// `**entries`
    SpreadNamed(Expr),
}

pub(crate) struct Statement {
    pub action: Action,
    pub line: usize,
    pub steps: usize,
}

pub(crate) enum Action {
    Write(Expr),
    Set(Target, Expr),
    /// An `else` is a last branch whose condition is true.
    If(Vec<Branch>),
    For(Box<For>),
    Scoped(Scope),
    /// Runs a block, and keeps what it writes in a slot.
    Capture(Scope, Slot),
    Generation(Scope),
    Do(Expr),
    Break,
    Continue,
}

pub(crate) struct Branch {
    pub condition: Expr,
    pub line: usize,
    pub body: Vec<Statement>,
}

pub(crate) enum Target {
    Slot(Slot),
    /// A namespace's.
    Attribute(Expr, Box<str>),
    Unpacked(Vec<Target>),
}

/// What is set within a scope is not seen outside it, nor in a loop's next pass.
pub(crate) struct Scope {
    /// Its variables that may be read before they are set. Each begins as the one that it hides.
    pub inherited: Vec<(Slot, Variable)>,
    pub body: Vec<Statement>,
}

pub(crate) struct For {
    pub target: Target,
    pub items: Expr,
    pub filter: Option<Expr>,
    /// For each item, apart from the body's.
    pub steps: usize,
    /// That of `loop`, if it is read.
    pub state: Option<Slot>,
    /// Whether `loop` may be asked about other passes, as by `loop.last`.
    pub looks_ahead: bool,
    /// A recursive loop is a macro, and this is its parameter for `loop.depth0`.
    pub depth: Option<Slot>,
    pub body: Scope,
    pub otherwise: Scope,
}

pub struct Macro {
    pub(crate) name: Box<str>,
    /// They have the first slots. Each has its default.
    pub(crate) parameters: Vec<(Box<str>, Expr)>,
    /// The slots of these three, where the body reads them.
    pub(crate) caller: Option<Slot>,
    pub(crate) varargs: Option<Slot>,
    pub(crate) kwargs: Option<Slot>,
    /// For each call, apart from the body's.
    pub(crate) steps: usize,
    pub(crate) slots: usize,
    pub(crate) body: Scope,
}
