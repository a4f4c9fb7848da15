//! From source to a [`crate::tree`].

mod expressions;
mod scopes;
mod statements;

use minijinja::machinery::{Token, ast, parse, parse_expr, tokenize};
use minijinja::syntax::SyntaxConfig;
use scopes::Scopes;

use crate::{Error, Expression, Filter, GenerationBlocks, Result, Template};

/// The filter that stands for a `{% generation %}` block, which minijinja's parser does not know.
const GENERATION: &str = "__generation";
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
}

pub(crate) fn template(source: &str) -> Result<Template> {
    // Jinja reads every line ending as a newline.
    let source = with_generation_filters(&source.replace("\r\n", "\n").replace('\r', "\n"));
    let ast::Stmt::Template(parsed) = parse(&source, "", syntax()).map_err(Error::syntax)? else {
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

/// transformers' settings.
fn syntax() -> SyntaxConfig {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("the syntax is valid")
}

/// Whatever cannot be read is left for the parser to report.
fn with_generation_filters(source: &str) -> String {
    let mut rewritten = String::new();
    let mut copied = 0;
    let mut opens_statement = false;
    for (token, span) in tokenize(source, false, syntax()).map_while(|token| token.ok()) {
        if opens_statement && let Token::Ident(keyword @ ("generation" | "endgeneration")) = token {
            rewritten += &source[copied..span.start_offset as usize];
            rewritten += &if keyword == "generation" { format!("filter {GENERATION}") } else { "endfilter".into() };
            copied = span.end_offset as usize;
        }
        opens_statement = matches!(token, Token::BlockStart);
    }
    rewritten + &source[copied..]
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
