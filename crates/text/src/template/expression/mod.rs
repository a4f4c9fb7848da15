//! One Jinja expression, with a chat template's filters and its limit on steps.

mod operands;
mod rewrite;
mod times;

use std::collections::BTreeSet;

use minijinja::machinery::ast::Expr;
use minijinja::machinery::{Token, parse_expr, tokenize};
use rewrite::{Rewriter, is_arithmetic, path};
use tokenmill_jinja::{self as jinja, Cause, Error, MAX_STEPS, Value};

/// A chain of operators is as deep a tree as it is long, and trees are walked on the stack.
const MAX_NAMES_AND_SIGNS: usize = 2048;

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
    compiled: jinja::Expression,
    /// The variables that it reads, each with the attributes that follow it: `policy.logprobs`.
    pub variables: BTreeSet<String>,
    /// What may have been meant for a name, and is a constant: `True`, or `3` where the expression reads no variable.
    pub constants: BTreeSet<String>,
    /// Whether it is only a variable and a position: `scores[1]`.
    pub is_item: bool,
}

impl Expression {
    pub fn new(source: &str, purpose: Purpose, class_names: ClassNames) -> Result<Self, String> {
        let tokens = tokenize(source, true, Default::default()).map_while(|token| token.ok());
        if tokens.filter(|(token, _)| is_name_or_sign(token)).count() > MAX_NAMES_AND_SIGNS {
            return Err(format!("it is over the limit of {MAX_NAMES_AND_SIGNS} names and signs"));
        }
        let tree = parse_expr(source).map_err(|error| explain(error.into()))?;
        let mut rewriter = Rewriter::new(source, purpose == Purpose::Numbers && is_arithmetic(&tree), class_names);
        let code = match purpose {
            Purpose::Condition => rewriter.condition(&tree),
            Purpose::Numbers => rewriter.code(&tree),
        };
        if let Some(refusal) = rewriter.refusal {
            return Err(refusal);
        }
        // Beside a variable, a number is most likely meant as one.
        if !rewriter.variables.is_empty() {
            rewriter.constants.retain(|spelling| spelling.starts_with(char::is_alphabetic));
        }
        Ok(Self {
            compiled: jinja::Expression::new(&code, &operands::FILTERS).map_err(explain)?,
            variables: rewriter.variables,
            constants: rewriter.constants,
            is_item: is_item(&tree),
        })
    }

    /// Whether a cause from [`Expression::evaluate`] is a null or a missing field. A cause names the operands' kinds.
    pub fn failed_on_null(cause: &str) -> bool {
        cause.split_whitespace().any(|word| word == "none" || word == "undefined")
    }

    pub fn evaluate<'a>(&'a self, variables: Vec<(&str, Value<'a>)>) -> Result<Value<'a>, String> {
        self.compiled.evaluate(variables).map_err(explain)
    }
}

fn is_name_or_sign(token: &Token) -> bool {
    !matches!(
        token,
        Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Int128(_) | Token::Float(_) | Token::Comma
    )
}

fn is_item(tree: &Expr) -> bool {
    let Expr::GetItem(item) = tree else { return false };
    path(&item.expr).is_some() && item.subscript_expr.as_const().is_some_and(|position| position.is_integer())
}

fn explain(error: Error) -> String {
    match error.cause() {
        Cause::OutOfSteps => format!("it is over the limit of {MAX_STEPS} steps for one row"),
        cause => cause.to_string(),
    }
}
