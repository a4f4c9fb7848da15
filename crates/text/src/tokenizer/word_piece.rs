//! The `tokenizer.json` that transformers makes of a `vocab.txt`, which is all that many BERT checkpoints have.

use serde_json::{Map, Value, json};
use tokenmill_hub::Repo;

use super::settings::{Settings, read_object};
use crate::{Error, Result};

const CLASSES: [&str; 3] = ["BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"];

/// `None` if the repository has no such vocabulary, or names a class that reads it in another way.
pub(super) fn tokenizer_json(repo: &Repo, settings: &Settings) -> Result<Option<String>> {
    let Some(lines) = repo.read_optional("vocab.txt")? else { return Ok(None) };
    let config = Value::from(read_object(repo, "tokenizer_config.json")?);
    if settings.class.as_ref().is_some_and(|class| !CLASSES.contains(&class.trim_end_matches("Fast"))) {
        return Ok(None);
    }
    let vocabulary: Map<String, Value> = lines.lines().zip(0..).map(|(token, id)| (token.into(), id.into())).collect();
    let special = |name: &str| {
        let usual = format!("[{}]", name.to_uppercase());
        let token = settings.token(&format!("{name}_token")).unwrap_or(&usual);
        let id = vocabulary
            .get(token)
            .ok_or_else(|| Error::file(format!("vocab.txt of {}", repo.name()), format!("it has no `{token}`")))?;
        Ok::<_, Error>(json!([token, id]))
    };
    let flag = |key: &str| config[key].as_bool().unwrap_or(true);
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": flag("tokenize_chinese_chars"),
            "strip_accents": config["strip_accents"], "lowercase": flag("do_lower_case"),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": special("sep")?, "cls": special("cls")?},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece", "unk_token": special("unk")?[0], "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": vocabulary,
        },
    });
    Ok(Some(tokenizer.to_string()))
}
