//! Most templates end with a generation prompt that no conversation changes. Knowing it saves a rendering for each row.

use std::collections::BTreeSet;

use tokenmill_jinja::Section;
use tokenmill_record::{Chat, Message, USER};

use super::Template;

/// What a conversation gives, and what makes the values that it could change.
const VARYING: [&str; 5] = ["messages", "tools", "namespace", "cycler", "joiner"];
const FLAG: &str = "add_generation_prompt";

pub(super) struct FixedPrompt {
    text: String,
    /// The options that it may read, such as `enable_thinking`.
    options: BTreeSet<String>,
}

impl FixedPrompt {
    pub fn of(template: &Template) -> Option<Self> {
        let [compiled] = Vec::from_iter(template.compiled.values())[..] else { return None };
        let options = options_of_ending(&compiled.sections)?;
        let question = Message::new(USER, "Well?");
        let render = |generation_prompt| template.render(&[&question], &Chat::default(), generation_prompt).ok();
        let text = render(true)?.text.strip_prefix(&render(false)?.text)?.to_owned();
        (!text.is_empty()).then_some(Self { text, options })
    }

    /// `None` where the row sets one of the options itself.
    pub fn for_chat(&self, chat: &Chat) -> Option<&str> {
        let sets_option = chat.template_args.keys().any(|name| self.options.contains(name));
        (!sets_option).then_some(&self.text)
    }
}

/// `None` unless all that the flag does is add an ending, which depends on nothing but options.
fn options_of_ending(sections: &[Section]) -> Option<BTreeSet<String>> {
    let (ending, body) = sections.split_last()?;
    if ending.guard.as_deref() != Some(FLAG) || body.iter().any(|section| section.reads.contains(FLAG)) {
        return None;
    }
    // Whatever sets one of its variables passes on those that it reads itself.
    let mut options = BTreeSet::new();
    let mut pending = Vec::from_iter(&ending.reads);
    while let Some(name) = pending.pop() {
        if options.insert(name.clone()) {
            pending
                .extend(body.iter().filter(|section| section.sets.contains(name)).flat_map(|section| &section.reads));
        }
    }
    (!VARYING.iter().any(|&name| options.contains(name))).then_some(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BODY: &str = "{% set role, ns = messages[-1].role, namespace() %}{% macro last() %}{{ tools }}{% endmacro %}\
        {% set think = think | default(true) %}{% set later = role %}{% if tools %}{% set mode = 1 %}{% endif %}";

    fn template(prompt: &str) -> String {
        format!("{BODY}{{%- if add_generation_prompt %}}{prompt}{{%- endif %}}\n")
    }

    fn is_fixed(source: &str) -> bool {
        options_of_ending(&tokenmill_jinja::Template::new(source).unwrap().sections).is_some()
    }

    #[test]
    fn a_prompt_is_fixed_only_as_the_templates_ending() {
        for prompt in ["<|assistant|>\n", "{{- '<|im_start|>assistant\\n' }}", "{% if think %}<think>{% endif %}"] {
            let source = template(prompt);
            assert!(is_fixed(&source), "{prompt}");
            assert!(!is_fixed(&format!("{source}</s>")));
            assert!(!is_fixed(&format!("{source}{{% if not add_generation_prompt %}}</s>{{% endif %}}")));
            assert!(!is_fixed(&format!("{{{{ add_generation_prompt }}}}{source}")));
            assert!(!is_fixed(&format!("{{% for message in messages %}}{source}{{% endfor %}}")));
        }
    }

    #[test]
    fn a_prompt_that_a_conversation_can_change_is_not_fixed() {
        let prompts = [
            "{{ role }}",
            "{{ ns.x }}",
            "{{ later }}",
            "{{ mode }}",
            "{{ last() }}",
            "{{ messages[:1] }}",
            "{{ tools }}",
            "{% set role = role | default('') %}{{ role }}",
            "a{% else %}b",
        ];
        for prompt in prompts {
            assert!(!is_fixed(&template(prompt)), "{prompt}");
        }
    }
}
