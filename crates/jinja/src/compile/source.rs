//! Respells a template where minijinja's parser would read it otherwise than Jinja2's. Lines keep their numbers.

use std::sync::LazyLock;

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use regex::{Captures, Regex};

use crate::{Error, Result};

/// The filter that stands for a `{% generation %}` block.
pub(super) const GENERATION: &str = "__generation";
/// The parser nests a run of operators, or of `elif`, as deep as it is long.
const MAX_LINKS: usize = 4096;

static ESCAPE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?s)\\(?:U(?<code>[[:xdigit:]]{8})|.)").expect("the pattern is valid"));

/// transformers' settings.
pub(super) fn syntax() -> SyntaxConfig {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("the syntax is valid")
}

/// Whatever cannot be read is left for the parser to report.
pub(super) fn prepared(source: &str) -> Result<String> {
    // Jinja reads every line ending as a newline.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut prepared = String::new();
    let mut copied = 0;
    let mut opens_statement = false;
    let mut signs_in_tag = 0;
    let mut branches = 0;
    for (token, span) in tokenize(&source, false, syntax()).map_while(|token| token.ok()) {
        let bytes = span.start_offset as usize..span.end_offset as usize;
        let respelled = match token {
            Token::Ident("generation") if opens_statement => Some(format!("filter {GENERATION}")),
            Token::Ident("endgeneration") if opens_statement => Some("endfilter".into()),
            Token::String(_) => Some(ESCAPE.replace_all(&source[bytes.clone()], known_escape).into_owned()),
            _ => None,
        };
        if let Some(respelled) = respelled {
            prepared.extend([&source[copied..bytes.start], &respelled]);
            copied = bytes.end;
        }
        match token {
            Token::BlockStart | Token::VariableStart => signs_in_tag = 0,
            Token::Ident("elif") => branches += 1,
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Float(_) | Token::Comma | Token::Colon => {}
            _ => signs_in_tag += 1,
        }
        if signs_in_tag.max(branches) > MAX_LINKS {
            let cause = format!("it is over the limit of {MAX_LINKS} `elif`, or of as many names and signs in a tag");
            return Err(Error::invalid(cause).at(span.start_line.into()));
        }
        opens_statement = matches!(token, Token::BlockStart);
    }
    Ok(prepared + &source[copied..])
}

/// One of Python's escapes, as one of JSON's.
fn known_escape(escape: &Captures) -> String {
    let code = escape.name("code").and_then(|code| u32::from_str_radix(code.as_str(), 16).ok());
    let character = match &escape[0] {
        r"\a" => '\x07',
        r"\v" => '\x0b',
        r"\/" => return r"\\/".into(),
        _ if let Some(character) = code.and_then(char::from_u32) => character,
        other => return other.into(),
    };
    character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!(r"\u{unit:04x}")).collect()
}
