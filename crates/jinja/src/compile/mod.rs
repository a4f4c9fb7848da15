//! From source to a [`crate::tree`].

mod expressions;
mod scopes;
mod source;
mod statements;

use minijinja::machinery::{ast, parse, parse_expr};
use scopes::Scopes;

use crate::{Error, Expression, Filter, GenerationBlocks, Result, Template};

/// Trees are walked on the stack.
const MAX_NESTING: usize = 256;

struct Compiler<'s> {
    scopes: Scopes<'s>,
    own_filters: &'s [(&'s str, Filter)],
    nesting: usize,
    /// The parts of expressions in the present statement.
    nodes: usize,
    open_captures: usize,
    generation_blocks: GenerationBlocks,
    /// Whether the present code lies within `{% autoescape true %}`.
    autoescapes: bool,
    /// Whether it lies within an `autoescape` whose flag is not a literal. That is compiled both ways.
    is_doubled: bool,
}

pub(crate) fn template(source: &str) -> Result<Template> {
    let source = source::prepared(source)?;
    let ast::Stmt::Template(parsed) = parse(&source, "", source::syntax()).map_err(Error::syntax)? else {
        unreachable!("the parser gives a template");
    };
    let mut compiler = Compiler::new(&[]);
    let mut body = Vec::new();
    let mut sections = Vec::new();
    for statement in &parsed.children {
        compiler.statement(statement, &mut body)?;
        compiler.scopes.section.guard = guard(statement).map(String::from);
        sections.push(std::mem::take(&mut compiler.scopes.section));
    }
    Ok(Template { generation_blocks: compiler.generation_blocks, root: compiler.scopes.into_root(), body, sections })
}

pub(crate) fn expression(source: &str, own_filters: &[(&str, Filter)]) -> Result<Expression> {
    let parsed = parse_expr(source)?;
    let mut compiler = Compiler::new(own_filters);
    let tree = compiler.expression(&parsed)?;
    Ok(Expression { root: compiler.scopes.into_root(), tree })
}

impl<'s> Compiler<'s> {
    fn new(own_filters: &'s [(&'s str, Filter)]) -> Self {
        Self {
            scopes: Scopes::new(),
            own_filters,
            nesting: 0,
            nodes: 0,
            open_captures: 0,
            generation_blocks: GenerationBlocks::None,
            autoescapes: false,
            is_doubled: false,
        }
    }

    fn nested<T>(&mut self, compile: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.nesting == MAX_NESTING {
            return Err(Error::invalid(format!("its code is over the limit of {MAX_NESTING} levels")));
        }
        self.nesting += 1;
        let compiled = compile(self);
        self.nesting -= 1;
        compiled
    }
}

fn guard<'s>(statement: &ast::Stmt<'s>) -> Option<&'s str> {
    match statement {
        ast::Stmt::IfCond(choice)
            if choice.false_body.is_empty()
                && let ast::Expr::Var(flag) = &choice.expr =>
        {
            Some(flag.id)
        }
        _ => None,
    }
}
