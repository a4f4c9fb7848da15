//! One Jinja expression, with a chat template's filters and its limit on steps.

mod operands;
mod rewrite;
mod times;

use std::collections::BTreeSet;
use std::sync::LazyLock;

use minijinja::machinery::ast::Expr;
use minijinja::machinery::parse_expr;
use minijinja::{Environment, Error, ErrorKind, Value};
use rewrite::{Rewriter, is_arithmetic, path};

use super::{MAX_STEPS, python};

/// A chain of operators is as deep a tree as it is long, and trees are walked on the stack.
const MAX_NAMES_AND_SIGNS: usize = 2048;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = python::environment();
    environment.set_fuel(Some(MAX_STEPS));
    operands::add_to(&mut environment);
    environment
});

/// How R, spreadsheets and databases write a value that is missing.
pub const MISSING_VALUE_WORDS: [&str; 6] = ["NA", "N/A", "n/a", "#N/A", "NULL", "None"];

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Condition,
    /// An expression of only names, numbers and arithmetic then goes through lists item by item.
    Numbers,
}

/// The names of the classes whose indices lie at a path such as `meta.label`. Anything else has none.
pub type ClassNames<'a> = &'a dyn Fn(&str) -> Vec<String>;

pub struct Expression {
    compiled: minijinja::Expression<'static, 'static>,
    /// The variables that it reads, each with the attributes that follow it: `policy.logprobs`.
    pub variables: BTreeSet<String>,
    /// The words that Jinja takes for constants, as it spells them: `True`.
    pub constants: BTreeSet<String>,
    /// Whether it is only a variable and a position: `scores[1]`.
    pub is_item: bool,
}

impl Expression {
    pub fn new(source: &str, purpose: Purpose, class_names: ClassNames) -> Result<Self, String> {
        let is_value = |token: &str| token.starts_with(|c: char| c.is_ascii_digit() || ",'\"".contains(c));
        if python::tokens(source).filter(|token| !is_value(token.as_str())).count() > MAX_NAMES_AND_SIGNS {
            return Err(format!("it is over the limit of {MAX_NAMES_AND_SIGNS} names and signs"));
        }
        let tree = parse_expr(source).map_err(|error| explain(&error))?;
        let mut rewriter = Rewriter::new(source, purpose == Purpose::Numbers && is_arithmetic(&tree), class_names);
        let code = match purpose {
            Purpose::Condition => rewriter.condition(&tree),
            Purpose::Numbers => rewriter.code(&tree),
        };
        if let Some(refusal) = rewriter.refusal {
            return Err(refusal);
        }
        let code = python::with_python_operators(&code);
        Ok(Self {
            compiled: ENVIRONMENT.compile_expression_owned(code).map_err(|error| explain(&error))?,
            variables: rewriter.variables,
            constants: rewriter.constants,
            is_item: is_item(&tree),
        })
    }

    /// Whether Jinja has a function of this name.
    pub fn is_built_in(name: &str) -> bool {
        ENVIRONMENT.globals().any(|(own, _)| own == name)
    }

    /// Whether a cause from [`Expression::evaluate`] is a null or a missing field. minijinja names the operands' kinds.
    pub fn failed_on_null(cause: &str) -> bool {
        cause.split_whitespace().any(|word| word == "none" || word == "undefined")
    }

    pub fn evaluate(&self, variables: Value) -> Result<Value, String> {
        self.compiled.eval(variables).map_err(|error| explain(&error))
    }
}

fn is_item(tree: &Expr) -> bool {
    let Expr::GetItem(item) = tree else { return false };
    path(&item.expr).is_some() && item.subscript_expr.as_const().is_some_and(|position| position.is_integer())
}

fn explain(error: &Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => format!("it is over the limit of {MAX_STEPS} steps for one row"),
        kind => error.detail().map_or_else(|| kind.to_string(), str::to_owned),
    }
}
