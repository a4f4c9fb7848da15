//! Adds calls to a template that report where it is as it writes. They change nothing in its output.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::python::{with_python_operators, with_whole_list};

pub(super) const RECORDER: &str = "__tokenmill";
pub(super) const GENERATION: &str = "__tokenmill_generation";
/// A block within a macro or the like, whose text reaches the output later, or never.
pub(super) const CAPTURED_GENERATION: &str = "__tokenmill_generation_captured";

/// A raw block, a comment, an expression, or a statement with its parts named.
static TAG: LazyLock<Regex> = LazyLock::new(|| {
    let code = r#"(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^"'])*?"#;
    let raw = r"\{%[-+]?\s*raw\s*[-+]?%\}.*?\{%[-+]?\s*endraw\s*[-+]?%\}";
    let statement = format!(r"(?<open>\{{%[-+]?)\s*(?<keyword>[a-z]+)(?<rest>{code})(?<close>[-+]?%\}})");
    Regex::new(&format!(
        r"(?s){raw}|\{{#.*?#\}}|(?<opener>\{{\{{[-+]?)(?<expression>{code})(?<closer>[-+]?\}}\}})|{statement}"
    ))
    .expect("the pattern is valid")
});

/// A `{% … %}` tag.
pub(super) struct Statement<'a> {
    pub start: usize,
    pub keyword: &'a str,
    pub rest: &'a str,
}

pub(super) fn statements(source: &str) -> impl Iterator<Item = Statement<'_>> {
    TAG.captures_iter(source).filter_map(|tag| {
        let keyword = tag.name("keyword")?.as_str();
        Some(Statement { start: tag.get_match().start(), keyword, rest: tag.name("rest")?.as_str() })
    })
}

/// Each new tag takes over the old one's whitespace control on its outer side, and lines keep their numbers.
pub(super) fn instrument(source: &str) -> String {
    // Jinja reads every line ending as a newline.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut open_loops = Vec::new();
    let mut loops = 0..;
    let mut open_captures = 0;
    let rewrite = |tag: &Captures| {
        if let Some(expression) = tag.name("expression") {
            return format!("{}{}{}", &tag["opener"], with_python_operators(expression.as_str()), &tag["closer"]);
        }
        let Some(keyword) = tag.name("keyword") else { return tag[0].to_owned() };
        let open = &tag["open"];
        let rest = &with_python_operators(&tag["rest"]);
        let close = &tag["close"];
        match keyword.as_str() {
            "macro" | "call" | "filter" => open_captures += 1,
            "set" if !rest.contains('=') => open_captures += 1,
            "endmacro" | "endcall" | "endfilter" | "endset" => open_captures -= 1,
            _ => {}
        }
        match keyword.as_str() {
            "generation" if open_captures > 0 => {
                format!("{open} filter {CAPTURED_GENERATION}({RECORDER}){rest}{close}")
            }
            "generation" => format!("{open} filter {GENERATION}({RECORDER}){rest}{close}"),
            "set" => format!("{}{}{close}", &source[tag.get_match().start()..keyword.end()], with_whole_list(rest)),
            "endgeneration" => format!("{open} endfilter{rest}{close}"),
            "for" => {
                let is_name = |word: &&str| word.chars().all(|c| c.is_alphanumeric() || c == '_');
                let item = rest.split_whitespace().next().filter(is_name).unwrap_or("none");
                let id = loops.next().expect("numbers do not run out");
                open_loops.push(id);
                format!("{open} for{rest} %}}{{% do {RECORDER}({id}, {item}) {close}")
            }
            "endfor" if let Some(id) = open_loops.pop() => {
                format!("{open} endfor{rest} %}}{{% do {RECORDER}({id}, none) {close}")
            }
            _ => format!("{}{rest}{close}", &source[tag.get_match().start()..keyword.end()]),
        }
    };
    TAG.replace_all(&source, rewrite).into_owned()
}

/// Which `{% generation %}` blocks a template has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Marks {
    None,
    Direct,
    Captured,
}

impl Marks {
    pub fn of(instrumented: &str) -> Self {
        if instrumented.contains(CAPTURED_GENERATION) {
            Self::Captured
        } else if instrumented.contains(GENERATION) {
            Self::Direct
        } else {
            Self::None
        }
    }
}
