//! Most templates end with a generation prompt that no conversation changes. Knowing it saves a rendering for each row.

use std::sync::LazyLock;

use minijinja::{Environment, context};
use regex::Regex;
use tokenmill_record::{Chat, Message, USER};

use super::Template;

const FLAG: &str = "add_generation_prompt";

static OPENING: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!(r"\{{%[-+]?\s*if {FLAG}\s*[-+]?%\}}")).expect("the pattern is valid"));
/// The names on the left of an assignment, or a macro's.
static ASSIGNED: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{%[-+]?\s*(?:set|macro)\b([^=%]*)").expect("the pattern is valid"));

/// The generation prompt, if it is the same for all conversations that bring no template arguments of their own.
pub(super) fn fixed(template: &Template) -> Option<String> {
    let is_fixed = |source: &String| depends_on_options_alone(&template.environment, source);
    if template.sources.len() > 1 || !template.sources.values().all(is_fixed) {
        return None;
    }
    let question = Message::new(USER, "Well?");
    let render = |generation_prompt| template.render(&[&question], &Chat::default(), generation_prompt).ok();
    render(true)?.text.strip_prefix(&render(false)?.text).filter(|prompt| !prompt.is_empty()).map(String::from)
}

/// Whether all that the flag does is add an ending, which reads nothing but options such as `enable_thinking`.
fn depends_on_options_alone(environment: &Environment, source: &str) -> bool {
    let Some(opening) = OPENING.find(source) else { return false };
    let (body, ending) = source.split_at(opening.start());
    // It compiles by itself only if it lies within no other statement.
    let Ok(ending) = environment.template_from_str(ending) else { return false };
    let may_vary = |name: &String| {
        name == "messages" || name == "tools" || ASSIGNED.captures_iter(body).any(|targets| targets[1].contains(name))
    };
    let writes_nothing_else =
        ending.render(context! { add_generation_prompt => false }).is_ok_and(|text| text.is_empty());
    !body.contains(FLAG) && writes_nothing_else && !ending.undeclared_variables(false).iter().any(may_vary)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generation_prompt_is_fixed_only_if_no_conversation_can_change_it() {
        let is_fixed = |source: &str| depends_on_options_alone(&super::super::python::environment(), source);
        let opening =
            "{% set role, ns = messages[-1].role, namespace() %}{% macro last() %}{{ messages }}{% endmacro %}";
        let source = |prompt: &str| format!("{opening}{{%- if add_generation_prompt %}}{prompt}{{%- endif %}}\n");
        for prompt in ["<|assistant|>\n", "{{- '<|im_start|>assistant\\n' }}", "{% if think %}<think>{% endif %}"] {
            let source = source(prompt);
            assert!(is_fixed(&source), "{prompt}");
            assert!(!is_fixed(&format!("{source}</s>")));
            assert!(!is_fixed(&format!("{{{{ add_generation_prompt }}}}{source}")));
            assert!(!is_fixed(&format!("{{% for message in messages %}}{source}{{% endfor %}}")));
        }
        for prompt in ["{{ role }}", "{{ ns.x }}", "{{ last() }}", "{{ messages }}", "{{ tools }}", "a{% else %}b"] {
            assert!(!is_fixed(&source(prompt)), "{prompt}");
        }
    }
}
