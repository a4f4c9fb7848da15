//! Checkpoints that hold a text model beside towers for pictures or sound. Only the text model is run.

use super::mistral;
use crate::config::{Config, Result};

pub(super) struct Multimodal {
    pub model_type: &'static str,
    /// The text model's `model_type`.
    text_type: &'static str,
    /// Whether the text model's own config may name another type.
    takes_any_text_model: bool,
    ties_by_default: bool,
    pub other_modules: &'static [&'static str],
    /// The text model's keys that transformers does not apply here.
    unread_keys: &'static [&'static str],
    /// The keys and default ids of the tokens that are embedded as the pad token where no picture takes their place.
    placeholders: &'static [(&'static str, u32)],
}

const PLAIN: Multimodal = Multimodal {
    model_type: "",
    text_type: "",
    takes_any_text_model: false,
    ties_by_default: true,
    other_modules: &["vision_tower", "multi_modal_projector"],
    unread_keys: &[],
    placeholders: &[],
};
const QWEN: Multimodal = Multimodal { ties_by_default: false, other_modules: &["visual"], ..PLAIN };

pub(super) const MULTIMODAL: [Multimodal; 5] = [
    Multimodal { model_type: "gemma3", text_type: "gemma3_text", unread_keys: &["final_logit_softcapping"], ..PLAIN },
    Multimodal {
        model_type: "gemma4",
        text_type: "gemma4_text",
        other_modules: &["vision_tower", "embed_vision", "audio_tower", "embed_audio"],
        placeholders: &[("image_token_id", 258_880), ("audio_token_id", 258_881), ("video_token_id", 258_884)],
        ..PLAIN
    },
    Multimodal { model_type: "qwen3_5", text_type: "qwen3_5_text", ..QWEN },
    Multimodal { model_type: "qwen3_5_moe", text_type: "qwen3_5_moe_text", ..QWEN },
    Multimodal { model_type: "mistral3", text_type: "mistral", takes_any_text_model: true, ..PLAIN },
];

impl Multimodal {
    pub fn text_config(&self, config: &Config) -> Result<Config> {
        let mut text = Config::new(config.require("text_config")?).without(self.unread_keys);
        if !self.takes_any_text_model {
            text.fields.remove("model_type");
        }
        text.fields.entry("model_type").or_insert(self.text_type.into());
        // Only at the top of a config does transformers take a Mistral with `layer_types` for a Ministral.
        if text.fields["model_type"] == mistral::FAMILY.model_type {
            text.fields.remove("layer_types");
        }
        if config.get("tie_word_embeddings")?.unwrap_or(self.ties_by_default) {
            text.fields.insert("tie_word_embeddings".into(), true.into());
        }
        if config.get("is_causal")? == Some(false) {
            text.fields.insert("is_causal".into(), false.into());
        }
        Ok(text)
    }

    /// Each placeholder's id, with the id that it is embedded as.
    pub fn stand_ins(&self, config: &Config) -> Result<Vec<(u32, u32)>> {
        let stand_in = |&(key, default): &(&str, u32)| {
            let pad_token = config.section("text_config")?.get("pad_token_id")?.unwrap_or(0);
            Ok((config.get(key)?.unwrap_or(default), pad_token))
        };
        self.placeholders.iter().map(stand_in).collect()
    }
}
