//! Compiles statements.

use minijinja::machinery::ast::{self, Stmt};

use super::Compiler;
use super::source::GENERATION;
use crate::builtins::markup;
use crate::tree::{Action, Argument, Branch, Call, Expr, For, Macro, Scope, Slot, Statement, Target, Variable};
use crate::{Error, GenerationBlocks, Result};

const NODES_FOR_A_STEP: usize = 4;
const LOOP: &str = "loop";

impl<'s> Compiler<'s> {
    /// Some statements become two.
    pub(super) fn statement(&mut self, statement: &Stmt<'s>, body: &mut Vec<Statement>) -> Result<()> {
        let line = line_of(statement);
        let outer_nodes = std::mem::take(&mut self.nodes);
        let actions = self.nested(|compiler| compiler.actions(statement)).map_err(|error| error.at(line))?;
        let steps = self.steps_since(outer_nodes);
        body.extend(actions.into_iter().map(|action| Statement { action, line, steps }));
        Ok(())
    }

    /// Those of the nodes counted since `outer_nodes` was put aside.
    fn steps_since(&mut self, outer_nodes: usize) -> usize {
        1 + std::mem::replace(&mut self.nodes, outer_nodes) / NODES_FOR_A_STEP
    }

    fn statements(&mut self, statements: &[Stmt<'s>]) -> Result<Vec<Statement>> {
        let mut body = Vec::new();
        statements.iter().try_for_each(|statement| self.statement(statement, &mut body))?;
        Ok(body)
    }

    fn actions(&mut self, statement: &Stmt<'s>) -> Result<Vec<Action>> {
        let action = match statement {
            Stmt::EmitRaw(text) => Action::Write(Expr::Str(text.raw.into())),
            Stmt::EmitExpr(emitted) if self.autoescapes => {
                let value = self.expression(&emitted.expr)?;
                Action::Write(self.filtered(value, markup::escape)?)
            }
            Stmt::EmitExpr(emitted) => Action::Write(self.expression(&emitted.expr)?),
            Stmt::IfCond(choice) => Action::If(self.branches(choice)?),
            Stmt::ForLoop(parsed) if parsed.recursive => {
                Action::Write(self.recursive_loop(parsed, line_of(statement))?)
            }
            Stmt::ForLoop(parsed) => {
                let items = self.expression(&parsed.iter)?;
                self.for_loop(parsed, items, None)?
            }
            Stmt::Break(_) => Action::Break,
            Stmt::Continue(_) => Action::Continue,
            Stmt::Set(assignment) => {
                let value = self.expression(&assignment.expr)?;
                Action::Set(self.target(&assignment.target)?, value)
            }
            Stmt::SetBlock(block) => {
                let (capture, text) = self.capture(&block.body, block.filter.as_ref())?;
                let text = self.block_text(text)?;
                return Ok(vec![capture, Action::Set(self.target(&block.target)?, text)]);
            }
            Stmt::FilterBlock(block) if matches!(&block.filter, ast::Expr::Filter(filter) if filter.name == GENERATION) =>
            {
                let kind = if self.open_captures > 0 { GenerationBlocks::Captured } else { GenerationBlocks::Direct };
                self.generation_blocks = self.generation_blocks.max(kind);
                Action::Generation(self.scope(&block.body)?)
            }
            Stmt::FilterBlock(block) => {
                let (capture, text) = self.capture(&block.body, Some(&block.filter))?;
                return Ok(vec![capture, Action::Write(text)]);
            }
            Stmt::WithBlock(block) => self.with_block(block, line_of(statement))?,
            Stmt::Macro(parsed) => {
                let slot = self.scopes.set(parsed.name);
                Action::Set(Target::Slot(slot), self.macro_of(parsed)?)
            }
            Stmt::CallBlock(block) => {
                let caller = self.macro_of(&block.macro_decl)?;
                Action::Write(self.call(&block.call, Some(caller))?)
            }
            Stmt::Do(parsed) => Action::Do(self.call(&parsed.call, None)?),
            Stmt::Block(block) => Action::Scoped(self.scope(&block.body)?),
            Stmt::AutoEscape(block) => self.autoescape(block, line_of(statement))?,
            Stmt::Template(_) | Stmt::Import(_) | Stmt::FromImport(_) | Stmt::Extends(_) | Stmt::Include(_) => {
                Action::Do(Expr::Refused("a chat template cannot load another".into()))
            }
        };
        Ok(vec![action])
    }

    fn branches(&mut self, mut choice: &ast::IfCond<'s>) -> Result<Vec<Branch>> {
        let mut branches = Vec::new();
        loop {
            let line = usize::from(choice.expr.span().start_line);
            let condition = self.expression(&choice.expr)?;
            branches.push(Branch { condition, line, body: self.branch(&choice.true_body)? });
            match &choice.false_body[..] {
                [] => return Ok(branches),
                [Stmt::IfCond(next)] => choice = next,
                otherwise => {
                    branches.push(Branch { condition: Expr::Bool(true), line, body: self.branch(otherwise)? });
                    return Ok(branches);
                }
            }
        }
    }

    fn branch(&mut self, statements: &[Stmt<'s>]) -> Result<Vec<Statement>> {
        let entry = self.scopes.enter_branch();
        let body = self.statements(statements)?;
        self.scopes.leave_branch(entry);
        Ok(body)
    }

    fn target(&mut self, target: &ast::Expr<'s>) -> Result<Target> {
        match target {
            ast::Expr::Var(variable) => Ok(Target::Slot(self.scopes.set(variable.id))),
            ast::Expr::GetAttr(attribute) => {
                Ok(Target::Attribute(self.expression(&attribute.expr)?, attribute.name.into()))
            }
            ast::Expr::List(list) => {
                self.nodes += list.items.len();
                list.items.iter().map(|item| self.target(item)).collect::<Result<_>>().map(Target::Unpacked)
            }
            _ => Err(Error::invalid("only a name can be set")),
        }
    }

    fn scope(&mut self, statements: &[Stmt<'s>]) -> Result<Scope> {
        self.scopes.open();
        let body = self.body_of_scope(statements)?;
        Ok(self.close_scope(body))
    }

    fn body_of_scope(&mut self, statements: &[Stmt<'s>]) -> Result<Vec<Statement>> {
        self.declare_all(statements);
        self.statements(statements)
    }

    fn close_scope(&mut self, body: Vec<Statement>) -> Scope {
        Scope { inherited: self.scopes.close(), body }
    }

    /// A macro sees what its scope sets later, so all of that must be known first.
    fn declare_all(&mut self, statements: &[Stmt<'s>]) {
        for statement in statements {
            match statement {
                Stmt::Set(assignment) => self.declare(&assignment.target),
                Stmt::SetBlock(block) => self.declare(&block.target),
                Stmt::Macro(parsed) => self.scopes.declare(parsed.name),
                Stmt::IfCond(choice) => {
                    self.declare_all(&choice.true_body);
                    self.declare_all(&choice.false_body);
                }
                _ => {}
            }
        }
    }

    fn declare(&mut self, target: &ast::Expr<'s>) {
        match target {
            ast::Expr::Var(variable) => self.scopes.declare(variable.id),
            ast::Expr::List(list) => list.items.iter().for_each(|item| self.declare(item)),
            _ => {}
        }
    }

    /// The action that runs a block, and the value of its filtered text.
    fn capture(&mut self, statements: &[Stmt<'s>], filters: Option<&ast::Expr<'s>>) -> Result<(Action, Expr)> {
        let slot = self.scopes.new_slot();
        self.scopes.open();
        self.open_captures += 1;
        let body = self.body_of_scope(statements)?;
        self.open_captures -= 1;
        // The filters see what the block sets.
        let text = self.block_text(local(slot))?;
        let text = self.filters_of_block(filters, text)?;
        Ok((Action::Capture(self.close_scope(body), slot), text))
    }

    fn block_text(&mut self, text: Expr) -> Result<Expr> {
        if self.autoescapes { self.filtered(text, markup::safe) } else { Ok(text) }
    }

    fn autoescape(&mut self, block: &ast::AutoEscape<'s>, line: usize) -> Result<Action> {
        if let Some(flag) = block.enabled.as_const() {
            return self.autoescaped(flag.is_true(), &block.body);
        }
        if self.is_doubled {
            return Ok(Action::Do(Expr::Refused("two nested `autoescape` blocks cannot both take a variable".into())));
        }
        self.is_doubled = true;
        let mut branches = Vec::new();
        for (condition, flag) in [(self.expression(&block.enabled)?, true), (Expr::Bool(true), false)] {
            let action = self.autoescaped(flag, &block.body)?;
            branches.push(Branch { condition, line, body: vec![Statement { action, line, steps: 1 }] });
        }
        self.is_doubled = false;
        Ok(Action::If(branches))
    }

    fn autoescaped(&mut self, flag: bool, statements: &[Stmt<'s>]) -> Result<Action> {
        let outer = std::mem::replace(&mut self.autoescapes, flag);
        let scope = self.scope(statements)?;
        self.autoescapes = outer;
        Ok(Action::Scoped(scope))
    }

    /// Each value is that outside the block.
    fn with_block(&mut self, block: &ast::WithBlock<'s>, line: usize) -> Result<Action> {
        let values = block.assignments.iter().map(|(_, value)| self.expression(value)).collect::<Result<Vec<_>>>()?;
        self.scopes.open();
        let mut body = Vec::new();
        for ((target, _), value) in block.assignments.iter().zip(values) {
            body.push(Statement { action: Action::Set(self.target(target)?, value), line, steps: 1 });
        }
        body.extend(self.body_of_scope(&block.body)?);
        Ok(Action::Scoped(self.close_scope(body)))
    }

    fn for_loop(&mut self, parsed: &ast::ForLoop<'s>, items: Expr, depth: Option<Slot>) -> Result<Action> {
        let outer_nodes = std::mem::take(&mut self.nodes);
        self.scopes.open();
        let target = self.target(&parsed.target)?;
        // The filter sees the item, but neither this `loop` nor what the body sets.
        let filter = parsed.filter_expr.as_ref().map(|filter| self.expression(filter)).transpose()?;
        let steps = self.steps_since(outer_nodes);
        self.scopes.set(LOOP);
        let body = self.body_of_scope(&parsed.body)?;
        let state = self.scopes.binding(LOOP);
        Ok(Action::For(Box::new(For {
            target,
            items,
            filter,
            steps,
            state: state.is_read.then_some(state.slot),
            looks_ahead: state.is_read_whole,
            depth,
            body: self.close_scope(body),
            otherwise: self.scope(&parsed.else_body)?,
        })))
    }

    /// The call of a macro that takes the items and the depth.
    fn recursive_loop(&mut self, parsed: &ast::ForLoop<'s>, line: usize) -> Result<Expr> {
        let arguments = vec![Argument::Positional(self.expression(&parsed.iter)?), Argument::Positional(Expr::Int(0))];
        self.scopes.open_macro();
        self.open_captures += 1;
        let items = self.scopes.new_slot();
        let depth = self.scopes.new_slot();
        let action = self.for_loop(parsed, local(items), Some(depth))?;
        self.open_captures -= 1;
        let definition = Macro {
            name: LOOP.into(),
            parameters: ["items", "depth"].map(|name| (name.into(), Expr::Undefined)).into(),
            caller: None,
            varargs: None,
            kwargs: None,
            steps: 1,
            slots: self.scopes.close_macro(),
            body: Scope { inherited: Vec::new(), body: vec![Statement { action, line, steps: 1 }] },
        };
        Ok(Expr::Call(Box::new(Call {
            subject: Expr::Macro(definition.into()),
            arguments,
            nesting: self.nesting,
            autoescapes: false,
        })))
    }

    fn macro_of(&mut self, parsed: &ast::Macro<'s>) -> Result<Expr> {
        let outer_nodes = std::mem::take(&mut self.nodes);
        self.scopes.open_macro();
        self.scopes.open();
        self.open_captures += 1;
        let mut parameters = Vec::new();
        for parameter in &parsed.args {
            match parameter {
                ast::Expr::Var(name) if !self.scopes.has(name.id) => {
                    self.scopes.set(name.id);
                    parameters.push((name.id.into(), Expr::Undefined));
                }
                _ => return Err(Error::invalid("a macro has one parameter twice")),
            }
        }
        let special = ["caller", "varargs", "kwargs"].map(|name| (!self.scopes.has(name)).then_some(name));
        special.into_iter().flatten().for_each(|name| _ = self.scopes.set(name));
        for ((_, default), parsed) in parameters.iter_mut().rev().zip(parsed.defaults.iter().rev()) {
            *default = self.expression(parsed)?;
        }
        let steps = self.steps_since(outer_nodes);
        let body = self.body_of_scope(&parsed.body)?;
        let slot_if_read =
            |name| Some(self.scopes.binding(name)).filter(|binding| binding.is_read).map(|binding| binding.slot);
        let [caller, varargs, kwargs] = special.map(|name| name.and_then(slot_if_read));
        let body = self.close_scope(body);
        self.open_captures -= 1;
        Ok(Expr::Macro(Box::new(Macro {
            name: parsed.name.into(),
            parameters,
            caller,
            varargs,
            kwargs,
            steps,
            slots: self.scopes.close_macro(),
            body,
        })))
    }
}

fn local(slot: Slot) -> Expr {
    Expr::Variable(Variable { levels_out: 0, slot })
}

fn line_of(statement: &Stmt) -> usize {
    let span = match statement {
        Stmt::Template(node) => node.span(),
        Stmt::EmitExpr(node) => node.span(),
        Stmt::EmitRaw(node) => node.span(),
        Stmt::ForLoop(node) => node.span(),
        Stmt::IfCond(node) => node.span(),
        Stmt::WithBlock(node) => node.span(),
        Stmt::Set(node) => node.span(),
        Stmt::SetBlock(node) => node.span(),
        Stmt::AutoEscape(node) => node.span(),
        Stmt::FilterBlock(node) => node.span(),
        Stmt::Block(node) => node.span(),
        Stmt::Import(node) => node.span(),
        Stmt::FromImport(node) => node.span(),
        Stmt::Extends(node) => node.span(),
        Stmt::Include(node) => node.span(),
        Stmt::Macro(node) => node.span(),
        Stmt::CallBlock(node) => node.span(),
        Stmt::Continue(node) => node.span(),
        Stmt::Break(node) => node.span(),
        Stmt::Do(node) => node.span(),
    };
    span.start_line.into()
}
