//! Any template is refused, or is compiled, rendered and searched for its answers without a panic.

use std::sync::LazyLock;

use crate::jobs::Jobs;
use serde_json::json;

static JOBS: LazyLock<Jobs<1>> = LazyLock::new(|| {
    let messages = json!([
        {"role": "user", "content": "é "},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]},
        {"role": "tool", "content": "日"},
        {"role": "assistant", "content": "unlearned", "weight": 0},
        {"role": "assistant", "content": " <b>ü"},
    ]);
    let jobs = Jobs::new(
        ["preview rows --model=. --chat-template=template"],
        Some(&json!({"messages": messages}).to_string()),
    );
    let model = json!({"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"});
    let tokenizer =
        json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model});
    std::fs::write("tokenizer.json", tokenizer.to_string()).unwrap();
    std::fs::write("tokenizer_config.json", json!({"eos_token": "?"}).to_string()).unwrap();
    let sound = "{% for message in messages %}{{ message.content }}{{ message.tool_calls }}.{% endfor %}";
    std::fs::write("template", sound).unwrap();
    assert_eq!(jobs.run(0).unwrap().summary.rows_written, 1);
    jobs
});

pub fn check(source: &str) {
    let jobs = &*JOBS;
    std::fs::write("template", source).unwrap();
    _ = jobs.run(0);
}
