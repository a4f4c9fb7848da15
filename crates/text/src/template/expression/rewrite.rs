//! An expression's tree as code again, in which each operator's operands go through [`super::operands`].

use std::collections::BTreeSet;

use minijinja::machinery::ast::{BinOpKind, CallArg, Compare, CompareOpKind, Expr, Filter, UnaryOpKind};
use tokenmill_record::quoted;

use super::ClassNames;
use super::operands::{ARITHMETIC, BY_ITEM, EQUALS, IS_IN, NO_LIST, ORDER, SCALAR, TEXT_ORDER, TRUTH};

/// The filters that give a value, or some of a list's items, as they are.
const KEEP_ITEMS: [&str; 10] = ["first", "last", "min", "max", "default", "d", "list", "sort", "unique", "reverse"];

pub(super) struct Rewriter<'a> {
    source: &'a str,
    goes_by_item: bool,
    class_names: ClassNames<'a>,
    is_in_chain: bool,
    /// The first reason why the code cannot be used.
    pub refusal: Option<String>,
    pub variables: BTreeSet<String>,
    pub constants: BTreeSet<String>,
}

impl<'a> Rewriter<'a> {
    pub fn new(source: &'a str, goes_by_item: bool, class_names: ClassNames<'a>) -> Self {
        Self {
            source,
            goes_by_item,
            class_names,
            is_in_chain: false,
            refusal: None,
            variables: BTreeSet::new(),
            constants: BTreeSet::new(),
        }
    }

    /// Code for a place where only the truth of a value counts.
    pub fn condition(&mut self, expr: &Expr) -> String {
        match expr {
            Expr::BinOp(link) if let sign @ ("and" | "or") = sign_of(&link.op) => {
                format!("({})", self.joined_terms(expr, sign, Self::condition))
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
                let spelling = &self.source[span.start_offset as usize..span.end_offset as usize];
                self.constants.insert(spelling.into());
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
            Expr::Compare(chain) => self.comparisons(chain),
            Expr::IfExpr(choice) => {
                let otherwise = choice.false_expr.as_ref().map(|other| format!(" else {}", self.code(other)));
                let condition = self.condition(&choice.test_expr);
                format!("({} if {condition}{})", self.code(&choice.true_expr), otherwise.unwrap_or_default())
            }
            Expr::Filter(filter) if let ("bool", Some(value)) = (filter.name, &filter.expr) => {
                format!("({}|bool)", self.condition(value))
            }
            Expr::Filter(filter) => {
                format!("({}|{}({}))", self.filtered(filter), filter.name, self.arguments(&filter.args))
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

    /// Code for the value that a filter is applied to.
    fn filtered(&mut self, filter: &Filter) -> String {
        let mut number = |expr| format!("{}|{NO_LIST}", self.code(expr));
        match (filter.name, &filter.expr) {
            // They are told what to make of anything else.
            ("float" | "int", Some(value)) if !filter.args.is_empty() => self.scalar(value),
            ("float" | "int" | "abs" | "round", Some(value)) => number(value),
            ("min" | "max" | "sum", Some(Expr::List(list))) if filter.args.is_empty() => {
                format!("[{}]", Vec::from_iter(list.items.iter().map(number)).join(", "))
            }
            (_, value) => self.optional(value),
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
        match sign {
            _ if self.goes_by_item => format!("({}|{BY_ITEM}('{sign}', {}))", self.code(left), self.code(right)),
            "==" | "!=" | "in" | "<" | "<=" | ">" | ">=" => self.comparison(left, sign, right),
            "+" | "~" | "and" | "or" => {
                format!("({} {sign} {})", self.joined_terms(left, sign, Self::code), self.code(right))
            }
            _ => format!("({} {sign} {})", self.scalar(left), self.scalar(right)),
        }
    }

    /// Terms that `sign` joins, with no brackets for each, which could be more than the parser takes.
    fn joined_terms(&mut self, expr: &Expr, sign: &str, term: fn(&mut Self, &Expr) -> String) -> String {
        match expr {
            Expr::BinOp(link) if sign_of(&link.op) == sign => {
                format!("{} {sign} {}", self.joined_terms(&link.left, sign, term), term(self, &link.right))
            }
            first => term(self, first),
        }
    }

    /// As in Python, `a < b < c` is `a < b and b < c`.
    fn comparisons(&mut self, chain: &Compare) -> String {
        let was_in_chain = self.is_in_chain;
        let is_chain = chain.ops.len() > 1;
        // An inner operand is written twice, so each level would double the code.
        if is_chain && was_in_chain {
            return self.refuse("it has a chain of comparisons within another. Join them with `and`".into());
        }
        self.is_in_chain |= is_chain;
        let mut left = &chain.expr;
        let mut links = Vec::new();
        for link in &chain.ops {
            links.push(self.comparison(left, comparison_sign(&link.op), &link.expr));
            left = &link.expr;
        }
        self.is_in_chain = was_in_chain;
        format!("({})", links.join(" and "))
    }

    fn comparison(&mut self, left: &Expr, sign: &str, right: &Expr) -> String {
        let left_classes = self.class_indices(left, right);
        let right_classes = self.class_indices(right, left);
        // Text has an order only beside a quoted string, since it may be a number that was read as text.
        let orders_text = left_classes.is_none() && right_classes.is_none() && (is_string(left) || is_string(right));
        let is_member = matches!(sign, "in" | "not in");
        let compares_lists = matches!(sign, "==" | "!=") && (is_written_list(left) || is_written_list(right));
        let left = left_classes.unwrap_or_else(|| if compares_lists { self.code(left) } else { self.scalar(left) });
        let right = match right_classes {
            Some(indices) => indices,
            None if compares_lists || is_member => self.code(right),
            None => self.scalar(right),
        };
        match sign {
            _ if compares_lists => format!("({left} {sign} {right})"),
            "in" => format!("({left}|{IS_IN}({right}))"),
            "not in" => format!("(not {left}|{IS_IN}({right}))"),
            "==" => format!("({left}|{EQUALS}({right}))"),
            "!=" => format!("(not {left}|{EQUALS}({right}))"),
            _ if orders_text => format!("({left}|{TEXT_ORDER}({right}) {sign} 0)"),
            _ => format!("({left}|{ORDER}({right}) {sign} 0)"),
        }
    }

    /// Code for a class's quoted name, or a list of them, where it is compared with a variable that holds their indices.
    fn class_indices(&mut self, names: &Expr, variable: &Expr) -> Option<String> {
        let items = match names {
            Expr::List(list) if list.items.iter().any(is_string) => &list.items[..],
            Expr::Tuple(tuple) if tuple.items.iter().any(is_string) => &tuple.items[..],
            name if is_string(name) => std::slice::from_ref(name),
            _ => return None,
        };
        let path = path_through_lists(variable)?;
        let classes = (self.class_names)(&path);
        if classes.is_empty() {
            return None;
        }
        let index = |item: &Expr| match string(item) {
            None => self.code(item),
            Some(name) => match classes.iter().position(|class| class == name) {
                Some(index) => format!("({index})"),
                None => self.refuse(format!("`{path}` has no class {name:?}. It has {}", quoted(&classes))),
            },
        };
        let indices = Vec::from_iter(items.iter().map(index)).join(", ");
        Some(if is_string(names) { indices } else { format!("[{indices}]") })
    }

    fn refuse(&mut self, cause: String) -> String {
        self.refusal.get_or_insert(cause);
        String::new()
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

/// The same with quoted keys, and without the positions in it: `turns[0]['label']` has `turns.label`.
fn path_through_lists(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Var(variable) => Some(variable.id.into()),
        Expr::GetAttr(attribute) => Some(format!("{}.{}", path_through_lists(&attribute.expr)?, attribute.name)),
        Expr::GetItem(item) => match string(&item.subscript_expr) {
            Some(key) => Some(format!("{}.{key}", path_through_lists(&item.expr)?)),
            None => path_through_lists(&item.expr),
        },
        Expr::Slice(slice) => path_through_lists(&slice.expr),
        Expr::Filter(filter) if KEEP_ITEMS.contains(&filter.name) => path_through_lists(filter.expr.as_ref()?),
        Expr::Call(call) => match (&call.expr, call.args.first()?) {
            (Expr::GetAttr(method), CallArg::Pos(key)) if method.name == "get" => {
                Some(format!("{}.{}", path_through_lists(&method.expr)?, string(key)?))
            }
            _ => None,
        },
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

fn string<'a>(expr: &'a Expr) -> Option<&'a str> {
    if let Expr::Const(constant) = expr { constant.value.as_str() } else { None }
}

fn is_string(expr: &Expr) -> bool {
    string(expr).is_some()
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
