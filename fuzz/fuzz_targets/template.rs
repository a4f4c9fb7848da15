//! Any template is refused, or is rewritten, rendered and searched for its answers without a panic.
#![no_main]

use std::sync::LazyLock;

use serde_json::json;
use tokenmill::{Command, Context, Memory};

static MODEL: LazyLock<(tempfile::TempDir, Context)> = LazyLock::new(|| {
    let model = json!({"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"});
    let tokenizer =
        json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model});
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    std::fs::write(folder.path().join("tokenizer_config.json"), json!({"eos_token": "?"}).to_string()).unwrap();
    let messages = json!([
        {"role": "user", "content": "é "},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]},
        {"role": "tool", "content": "日"},
        {"role": "assistant", "content": " <b>ü"},
    ]);
    let rows = Memory::JsonLines(json!({"messages": messages}).to_string().as_bytes().into());
    (folder, Context { rows: Some(rows), threads: Some(std::num::NonZeroUsize::MIN), ..Context::default() })
});

libfuzzer_sys::fuzz_target!(|source: &str| {
    let (folder, context) = &*MODEL;
    let (model, template) = (folder.path().to_str().unwrap(), folder.path().join("template"));
    std::fs::write(&template, source).unwrap();
    for train_on in ["--train-on=assistant", "--train-on=last"] {
        _ = Command::from_words([
            "preview",
            "rows",
            "-m",
            model,
            train_on,
            "--chat-template",
            template.to_str().unwrap(),
        ])
        .unwrap()
        .run(context);
    }
});
