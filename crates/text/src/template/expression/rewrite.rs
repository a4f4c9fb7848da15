//! An expression's tree as code again, in which each operator's operands go through [`super::operands`].
//!
//! minijinja's operators cannot be replaced, so filters take their place.

use std::collections::{BTreeMap, BTreeSet};

use minijinja::machinery::ast::{BinOpKind, CallArg, CompareOpKind, Expr, UnaryOpKind};

use super::AsStored;
use super::operands::{ARITHMETIC, BY_ITEM, EQUALS, IS_IN, NUMBER, SCALAR, STRING, TRUTH};

const ORDERS: [&str; 4] = ["<", "<=", ">", ">="];

pub(super) struct Rewriter<'a> {
    source: &'a str,
    goes_by_item: bool,
    as_stored: AsStored<'a>,
    /// What takes the place of some quoted strings, by their offsets in the source.
    stored_strings: BTreeMap<u32, String>,
    pub refusal: Option<String>,
    pub variables: BTreeSet<String>,
    pub constants: BTreeSet<String>,
}

impl<'a> Rewriter<'a> {
    pub fn new(source: &'a str, goes_by_item: bool, as_stored: AsStored<'a>) -> Self {
        Self {
            source,
            goes_by_item,
            as_stored,
            stored_strings: BTreeMap::new(),
            refusal: None,
            variables: BTreeSet::new(),
            constants: BTreeSet::new(),
        }
    }

    /// Code for a place where only the truth of a value counts.
    pub fn condition(&mut self, expr: &Expr) -> String {
        match expr {
            Expr::BinOp(link) if let sign @ ("and" | "or") = sign_of(&link.op) => {
                format!("({})", self.chain(expr, sign, Self::condition))
            }
            other => format!("{}|{TRUTH}", self.code(other)),
        }
    }

    /// Code that any operator or attribute may follow.
    pub fn code(&mut self, expr: &Expr) -> String {
        match expr {
            Expr::Var(variable) => self.variable(variable.id.into()),
            Expr::GetAttr(attribute) => match path(expr) {
                Some(path) => self.variable(path),
                None => format!("{}.{}", self.code(&attribute.expr), attribute.name),
            },
            Expr::Const(constant) => {
                let span = constant.span();
                if let Some(stored) = self.stored_strings.get(&span.start_offset) {
                    return format!("({stored})");
                }
                let spelling = &self.source[span.start_offset as usize..span.end_offset as usize];
                if spelling.starts_with(char::is_alphabetic) {
                    self.constants.insert(spelling.into());
                }
                format!("({spelling})")
            }
            Expr::GetItem(item) => format!("{}[{}]", self.code(&item.expr), self.code(&item.subscript_expr)),
            Expr::Slice(slice) => {
                let bounds = [&slice.start, &slice.stop, &slice.step].map(|bound| self.optional(bound));
                format!("{}[{}]", self.code(&slice.expr), bounds.join(":"))
            }
            Expr::UnaryOp(unary) => match unary.op {
                UnaryOpKind::Not => format!("(not {})", self.condition(&unary.expr)),
                UnaryOpKind::Neg if self.goes_by_item => format!("(0|{BY_ITEM}('-', {}))", self.code(&unary.expr)),
                UnaryOpKind::Neg => format!("(-({}))", self.scalar(&unary.expr)),
            },
            Expr::BinOp(binary) => self.operation(&binary.left, sign_of(&binary.op), &binary.right),
            Expr::Compare(chain) => {
                let operands = [&chain.expr].into_iter().chain(chain.ops.iter().map(|link| &link.expr));
                let signs = chain.ops.iter().map(|link| comparison_sign(&link.op));
                self.comparison(&Vec::from_iter(operands), &Vec::from_iter(signs))
            }
            Expr::IfExpr(choice) => {
                let otherwise = choice.false_expr.as_ref().map(|other| format!(" else {}", self.code(other)));
                let condition = self.condition(&choice.test_expr);
                format!("({} if {condition}{})", self.code(&choice.true_expr), otherwise.unwrap_or_default())
            }
            Expr::Filter(filter) => {
                format!("({}|{}({}))", self.optional(&filter.expr), filter.name, self.arguments(&filter.args))
            }
            Expr::Test(test) => format!("({} is {}({}))", self.code(&test.expr), test.name, self.arguments(&test.args)),
            Expr::Call(call) => format!("{}({})", self.code(&call.expr), self.arguments(&call.args)),
            Expr::List(list) => format!("[{}]", self.items(&list.items)),
            Expr::Tuple(tuple) => format!("({})", self.items(&tuple.items)),
            Expr::Map(map) => {
                let entry = |(key, value)| format!("{}: {}, ", self.code(key), self.code(value));
                format!("{{{}}}", String::from_iter(map.keys.iter().zip(&map.values).map(entry)))
            }
        }
    }

    fn variable(&mut self, path: String) -> String {
        self.variables.insert(path.clone());
        path
    }

    /// Code for a place where a number is likely. There, `+` adds lists of one number, and does not join them.
    fn scalar(&mut self, expr: &Expr) -> String {
        match expr {
            Expr::BinOp(sum) if matches!(sum.op, BinOpKind::Add) => {
                format!("({} + {})", self.scalar(&sum.left), self.scalar(&sum.right))
            }
            other => format!("{}|{SCALAR}", self.code(other)),
        }
    }

    fn operation(&mut self, left: &Expr, sign: &str, right: &Expr) -> String {
        if matches!(sign, "==" | "!=" | "in") {
            self.find_stored_strings(left, sign, right);
        }
        match sign {
            _ if self.goes_by_item => format!("({}|{BY_ITEM}('{sign}', {}))", self.code(left), self.code(right)),
            _ if ORDERS.contains(&sign) => self.comparison(&[left, right], &[sign]),
            "in" => format!("({}|{IS_IN}({}))", self.scalar(left), self.code(right)),
            "==" | "!=" if is_written_list(left) || is_written_list(right) => {
                format!("({} {sign} {})", self.code(left), self.code(right))
            }
            "==" => format!("({}|{EQUALS}({}))", self.scalar(left), self.scalar(right)),
            "!=" => format!("(not {}|{EQUALS}({}))", self.scalar(left), self.scalar(right)),
            "+" | "~" | "and" | "or" => format!("({} {sign} {})", self.chain(left, sign, Self::code), self.code(right)),
            _ => format!("({} {sign} {})", self.scalar(left), self.scalar(right)),
        }
    }

    /// Terms that `sign` joins, with no brackets for each, which could be more than the parser takes.
    fn chain(&mut self, expr: &Expr, sign: &str, term: fn(&mut Self, &Expr) -> String) -> String {
        match expr {
            Expr::BinOp(link) if sign_of(&link.op) == sign => {
                format!("{} {sign} {}", self.chain(&link.left, sign, term), term(self, &link.right))
            }
            first => term(self, first),
        }
    }

    /// Looks up the quoted strings that one comparison sets beside a variable.
    fn find_stored_strings(&mut self, left: &Expr, sign: &str, right: &Expr) {
        let (variable, others) = match (left, sign, right) {
            (Expr::Var(variable), "in" | "not in", Expr::List(list)) => (variable, &list.items[..]),
            (Expr::Var(variable), "in" | "not in", Expr::Tuple(tuple)) => (variable, &tuple.items[..]),
            (_, "in" | "not in", _) => return,
            (Expr::Var(variable), _, other) | (other, _, Expr::Var(variable)) => {
                (variable, std::slice::from_ref(other))
            }
            _ => return,
        };
        for other in others {
            let Expr::Const(constant) = other else { continue };
            let Some(text) = constant.value.as_str() else { continue };
            match (self.as_stored)(variable.id, text) {
                Ok(Some(stored)) => _ = self.stored_strings.insert(constant.span().start_offset, stored.to_string()),
                Ok(None) => {}
                Err(refusal) => self.refusal = Some(refusal),
            }
        }
    }

    /// Each sign stands between two of the operands.
    fn comparison(&mut self, operands: &[&Expr], signs: &[&str]) -> String {
        for (&[left, right], sign) in operands.array_windows().zip(signs) {
            self.find_stored_strings(left, sign, right);
        }
        // Text has an order only beside a quoted string, since it may be a number that was read as text.
        let ordered = if operands.iter().any(|operand| is_string(operand)) { STRING } else { NUMBER };
        let mut code = String::new();
        for (position, operand) in operands.iter().enumerate() {
            let before = position.checked_sub(1).map_or("", |before| signs[before]);
            let after = signs.get(position).copied().unwrap_or_default();
            let operand = if ORDERS.contains(&before) || ORDERS.contains(&after) {
                format!("{}|{ordered}", self.scalar(operand))
            } else if matches!(before, "in" | "not in") {
                self.code(operand)
            } else {
                self.scalar(operand)
            };
            code += &format!("{operand} {after} ");
        }
        format!("({code})")
    }

    fn optional(&mut self, expr: &Option<Expr>) -> String {
        expr.as_ref().map(|expr| self.code(expr)).unwrap_or_default()
    }

    fn items(&mut self, items: &[Expr]) -> String {
        items.iter().map(|item| self.code(item) + ", ").collect()
    }

    fn arguments(&mut self, arguments: &[CallArg]) -> String {
        let code = |argument: &CallArg| match argument {
            CallArg::Pos(value) => self.code(value),
            CallArg::Kwarg(name, value) => format!("{name}={}", self.code(value)),
            CallArg::PosSplat(values) => format!("*{}", self.code(values)),
            CallArg::KwargSplat(values) => format!("**{}", self.code(values)),
        };
        Vec::from_iter(arguments.iter().map(code)).join(", ")
    }
}

/// That of a variable and the attributes after it: `policy.logprobs`.
pub(super) fn path(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Var(variable) => Some(variable.id.into()),
        Expr::GetAttr(attribute) => Some(format!("{}.{}", path(&attribute.expr)?, attribute.name)),
        _ => None,
    }
}

/// Whether it has only names, numbers and operators, with no position, filter or call. A name may have a quoted key.
pub(super) fn is_arithmetic(expr: &Expr) -> bool {
    match expr {
        Expr::Var(_) => true,
        Expr::Const(constant) => constant.value.is_number(),
        Expr::GetAttr(attribute) => is_arithmetic(&attribute.expr),
        Expr::GetItem(item) => is_string(&item.subscript_expr) && is_arithmetic(&item.expr),
        Expr::UnaryOp(unary) => matches!(unary.op, UnaryOpKind::Neg) && is_arithmetic(&unary.expr),
        Expr::BinOp(binary) => {
            ARITHMETIC.contains(&sign_of(&binary.op)) && is_arithmetic(&binary.left) && is_arithmetic(&binary.right)
        }
        _ => false,
    }
}

fn is_written_list(expr: &Expr) -> bool {
    matches!(expr, Expr::List(_))
}

fn is_string(expr: &Expr) -> bool {
    matches!(expr, Expr::Const(constant) if constant.value.as_str().is_some())
}

fn sign_of(operator: &BinOpKind) -> &'static str {
    match operator {
        BinOpKind::Eq => "==",
        BinOpKind::Ne => "!=",
        BinOpKind::Lt => "<",
        BinOpKind::Lte => "<=",
        BinOpKind::Gt => ">",
        BinOpKind::Gte => ">=",
        BinOpKind::In => "in",
        BinOpKind::ScAnd => "and",
        BinOpKind::ScOr => "or",
        BinOpKind::Add => "+",
        BinOpKind::Sub => "-",
        BinOpKind::Mul => "*",
        BinOpKind::Div => "/",
        BinOpKind::FloorDiv => "//",
        BinOpKind::Rem => "%",
        BinOpKind::Pow => "**",
        BinOpKind::Concat => "~",
    }
}

fn comparison_sign(operator: &CompareOpKind) -> &'static str {
    match operator {
        CompareOpKind::Eq => "==",
        CompareOpKind::Ne => "!=",
        CompareOpKind::Lt => "<",
        CompareOpKind::Lte => "<=",
        CompareOpKind::Gt => ">",
        CompareOpKind::Gte => ">=",
        CompareOpKind::In => "in",
        CompareOpKind::NotIn => "not in",
    }
}
