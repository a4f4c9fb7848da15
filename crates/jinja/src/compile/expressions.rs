//! Compiles expressions.

use minijinja::machinery::ast::{self, BinOpKind, CallArg, CompareOpKind, UnaryOpKind};
use minijinja::value::ValueKind;

use super::Compiler;
use crate::builtins::markup;
use crate::operators::{Arithmetic, Comparison};
use crate::tree::{Argument, Call, Expr};
use crate::value::Loop;
use crate::{Error, Filter, Result, builtins};

/// A part of an expression is less work than a step, and a long literal more.
const LITERAL_BYTES_FOR_A_NODE: usize = 64;

impl<'s> Compiler<'s> {
    pub(super) fn expression(&mut self, expr: &ast::Expr<'s>) -> Result<Expr> {
        self.nodes += 1;
        self.nested(|compiler| compiler.node(expr))
    }

    fn node(&mut self, expr: &ast::Expr<'s>) -> Result<Expr> {
        Ok(match expr {
            ast::Expr::Const(constant) => {
                self.nodes += constant.value.as_str().map_or(0, str::len) / LITERAL_BYTES_FOR_A_NODE;
                literal(&constant.value)?
            }
            ast::Expr::List(list) => Expr::List(self.expressions(&list.items)?),
            ast::Expr::Tuple(tuple) => Expr::Tuple(self.expressions(&tuple.items)?),
            ast::Expr::Map(map) => {
                Expr::Dict(self.expressions(&map.keys)?.into_iter().zip(self.expressions(&map.values)?).collect())
            }
            ast::Expr::Var(variable) => Expr::Variable(self.scopes.read(variable.id)),
            ast::Expr::GetAttr(attribute) => self.attribute(&attribute.expr, attribute.name)?,
            ast::Expr::GetItem(item) => match string(&item.subscript_expr) {
                Some(name) => self.attribute(&item.expr, name)?,
                None => Expr::Item([self.expression(&item.expr)?, self.expression(&item.subscript_expr)?].into()),
            },
            ast::Expr::Slice(slice) => {
                let sliced = self.expression(&slice.expr)?;
                Expr::Slice(
                    [sliced, self.optional(&slice.start)?, self.optional(&slice.stop)?, self.optional(&slice.step)?]
                        .into(),
                )
            }
            ast::Expr::UnaryOp(unary) => match (&unary.op, self.expression(&unary.expr)?) {
                (UnaryOpKind::Not, operand) => Expr::Not(operand.into()),
                (UnaryOpKind::Neg, Expr::Int(integer)) => Expr::Int(-integer),
                (UnaryOpKind::Neg, operand) => Expr::Negate(operand.into()),
            },
            ast::Expr::BinOp(binary) => self.operation(binary)?,
            ast::Expr::Compare(chain) => {
                let first = self.expression(&chain.expr)?;
                let links = chain.ops.iter().map(|link| Ok((chained(link.op), self.expression(&link.expr)?)));
                Expr::Compare(first.into(), links.collect::<Result<_>>()?)
            }
            ast::Expr::IfExpr(choice) => {
                let condition = self.expression(&choice.test_expr)?;
                Expr::If([condition, self.expression(&choice.true_expr)?, self.optional(&choice.false_expr)?].into())
            }
            ast::Expr::Filter(filter) => {
                let subject = self.optional(&filter.expr)?;
                self.filter(filter, subject)?
            }
            ast::Expr::Test(test) => {
                let subject = self.expression(&test.expr)?;
                let call = self.call_of(subject, &test.args)?;
                builtins::test(test.name).map_or_else(refused, |test| Expr::Test(test, call))
            }
            ast::Expr::Call(call) => self.call(call, None)?,
        })
    }

    fn expressions<'e>(&mut self, exprs: impl IntoIterator<Item = &'e ast::Expr<'s>>) -> Result<Box<[Expr]>>
    where
        's: 'e,
    {
        exprs.into_iter().map(|expr| self.expression(expr)).collect()
    }

    fn optional(&mut self, expr: &Option<ast::Expr<'s>>) -> Result<Expr> {
        expr.as_ref().map_or(Ok(Expr::Undefined), |expr| self.expression(expr))
    }

    fn attribute(&mut self, owner: &ast::Expr<'s>, name: &str) -> Result<Expr> {
        Ok(Expr::Attribute(self.owner_of(name, owner)?.into(), name.into()))
    }

    fn owner_of(&mut self, attribute: &str, owner: &ast::Expr<'s>) -> Result<Expr> {
        match owner {
            ast::Expr::Var(variable) if Loop::NEARSIGHTED.contains(&attribute) => {
                Ok(Expr::Variable(self.scopes.read_as(variable.id, false)))
            }
            _ => self.expression(owner),
        }
    }

    fn operation(&mut self, binary: &ast::BinOp<'s>) -> Result<Expr> {
        match binary.op {
            BinOpKind::Add => self.expressions(terms(binary)).map(Expr::Sum),
            BinOpKind::Concat if self.autoescapes => {
                let terms = Expr::Tuple(self.expressions(terms(binary))?);
                self.filtered(terms, markup::join)
            }
            BinOpKind::Concat => self.expressions(terms(binary)).map(Expr::Concat),
            BinOpKind::ScAnd => self.expressions(terms(binary)).map(Expr::And),
            BinOpKind::ScOr => self.expressions(terms(binary)).map(Expr::Or),
            BinOpKind::Sub => self.arithmetic(Arithmetic::Subtract, binary),
            BinOpKind::Mul => self.arithmetic(Arithmetic::Multiply, binary),
            BinOpKind::Div => self.arithmetic(Arithmetic::Divide, binary),
            BinOpKind::FloorDiv => self.arithmetic(Arithmetic::FloorDivide, binary),
            BinOpKind::Rem => self.arithmetic(Arithmetic::Remainder, binary),
            BinOpKind::Pow => self.arithmetic(Arithmetic::Power, binary),
            BinOpKind::Eq => self.comparison(Comparison::Equal, binary),
            BinOpKind::Ne => Ok(Expr::Not(self.comparison(Comparison::Equal, binary)?.into())),
            BinOpKind::Lt => self.comparison(Comparison::Less, binary),
            BinOpKind::Lte => self.comparison(Comparison::LessOrEqual, binary),
            BinOpKind::Gt => self.comparison(Comparison::Greater, binary),
            BinOpKind::Gte => self.comparison(Comparison::GreaterOrEqual, binary),
            BinOpKind::In => self.comparison(Comparison::In, binary),
        }
    }

    fn arithmetic(&mut self, operator: Arithmetic, binary: &ast::BinOp<'s>) -> Result<Expr> {
        Ok(Expr::Arithmetic(operator, [self.expression(&binary.left)?, self.expression(&binary.right)?].into()))
    }

    fn comparison(&mut self, comparison: Comparison, binary: &ast::BinOp<'s>) -> Result<Expr> {
        let left = self.expression(&binary.left)?.into();
        let right = self.expression(&binary.right)?;
        let candidates = match (comparison, &right) {
            (Comparison::Equal, _) => Some(std::slice::from_ref(&right)),
            (Comparison::In, Expr::List(items) | Expr::Tuple(items)) => Some(&items[..]),
            _ => None,
        };
        let text = |candidate: &Expr| if let Expr::Str(text) = candidate { Some(text.clone()) } else { None };
        Ok(match candidates.and_then(|candidates| candidates.iter().map(text).collect()) {
            Some(texts) => Expr::IsOneOf(left, texts),
            None => Expr::Compare(left, [(comparison, right)].into()),
        })
    }

    fn filter(&mut self, filter: &ast::Filter<'s>, subject: Expr) -> Result<Expr> {
        let call = self.call_of(subject, &filter.args)?;
        let own = self.own_filters.iter().find(|(name, _)| *name == filter.name);
        let found = match own {
            Some(&(_, own)) => Ok(own),
            None if self.autoescapes => builtins::autoescaping_filter(filter.name),
            None => builtins::filter(filter.name),
        };
        Ok(found.map_or_else(refused, |filter| Expr::Filter(filter, call)))
    }

    /// By a filter that the source does not name.
    pub(super) fn filtered(&mut self, subject: Expr, filter: Filter) -> Result<Expr> {
        Ok(Expr::Filter(filter, self.call_of(subject, &[])?))
    }

    /// A block's filters. The parser leaves out their first subject.
    pub(super) fn filters_of_block(&mut self, filters: Option<&ast::Expr<'s>>, text: Expr) -> Result<Expr> {
        let Some(ast::Expr::Filter(last)) = filters else { return Ok(text) };
        self.nodes += 1;
        let subject = self.nested(|compiler| compiler.filters_of_block(last.expr.as_ref(), text))?;
        self.filter(last, subject)
    }

    /// `caller` is the body of a `{% call %}` block.
    pub(super) fn call(&mut self, parsed: &ast::Call<'s>, caller: Option<Expr>) -> Result<Expr> {
        let (subject, method) = match &parsed.expr {
            ast::Expr::GetAttr(attribute) => (self.owner_of(attribute.name, &attribute.expr)?, Some(attribute.name)),
            callee => (self.expression(callee)?, None),
        };
        if let (Some("get"), [CallArg::Pos(key)], None) = (method, &parsed.args[..], &caller)
            && let Some(key) = string(key)
        {
            return Ok(Expr::Get(subject.into(), key.into()));
        }
        let mut call = self.call_of(subject, &parsed.args)?;
        call.arguments.extend(caller.map(|caller| Argument::Named("caller".into(), caller)));
        Ok(match method {
            Some(name) => Expr::Method(builtins::method(name), name.into(), call),
            None => Expr::Call(call),
        })
    }

    fn call_of(&mut self, subject: Expr, arguments: &[CallArg<'s>]) -> Result<Box<Call>> {
        let argument = |argument: &CallArg<'s>| match argument {
            CallArg::Pos(value) => self.expression(value).map(Argument::Positional),
            CallArg::Kwarg(name, value) => Ok(Argument::Named((*name).into(), self.expression(value)?)),
            CallArg::PosSplat(items) => self.expression(items).map(Argument::Spread),
            CallArg::KwargSplat(entries) => self.expression(entries).map(Argument::SpreadNamed),
        };
        let arguments = arguments.iter().map(argument).collect::<Result<_>>()?;
        Ok(Box::new(Call { subject, arguments, nesting: self.nesting, autoescapes: self.autoescapes }))
    }
}

fn refused(error: Error) -> Expr {
    Expr::Refused(error.to_string().into())
}

fn literal(value: &minijinja::Value) -> Result<Expr> {
    Ok(match value.kind() {
        _ if let Some(text) = value.as_str() => Expr::Str(text.into()),
        ValueKind::None => Expr::None,
        ValueKind::Bool => Expr::Bool(value.is_true()),
        _ if value.is_integer() => Expr::Int(value.clone().try_into()?),
        _ => Expr::Float(value.clone().try_into()?),
    })
}

fn string<'e>(expr: &'e ast::Expr) -> Option<&'e str> {
    if let ast::Expr::Const(constant) = expr { constant.value.as_str() } else { None }
}

/// The operands of a run of one operator, which the parser nests to the left.
fn terms<'e, 's>(mut link: &'e ast::BinOp<'s>) -> impl Iterator<Item = &'e ast::Expr<'s>> {
    let operator = std::mem::discriminant(&link.op);
    let mut terms = vec![&link.right];
    while let ast::Expr::BinOp(earlier) = &link.left
        && std::mem::discriminant(&earlier.op) == operator
    {
        link = earlier;
        terms.push(&link.right);
    }
    terms.push(&link.left);
    terms.into_iter().rev()
}

fn chained(operator: CompareOpKind) -> Comparison {
    match operator {
        CompareOpKind::Eq => Comparison::Equal,
        CompareOpKind::Ne => Comparison::NotEqual,
        CompareOpKind::Lt => Comparison::Less,
        CompareOpKind::Lte => Comparison::LessOrEqual,
        CompareOpKind::Gt => Comparison::Greater,
        CompareOpKind::Gte => Comparison::GreaterOrEqual,
        CompareOpKind::In => Comparison::In,
        CompareOpKind::NotIn => Comparison::NotIn,
    }
}
