//! Rotary position embeddings.

use std::f32::consts::TAU;

use crate::config::Fields;

#[derive(Clone, Debug)]
pub struct Rope {
    frequencies: Vec<f32>,
}

impl Rope {
    /// Reads transformers 5's `rope_parameters`, or the older `rope_scaling` with its keys beside it.
    pub(crate) fn parse(raw: &Fields, head_dim: usize, is_neox: bool) -> Result<Self, String> {
        let own = Fields(raw.get("rope_scaling")?.or(raw.get("rope_parameters")?).unwrap_or_default());
        let either =
            |key, older| -> Result<Option<f64>, String> { Ok(own.get(key)?.or(raw.get(key)?).or(raw.get(older)?)) };
        let theta = either("rope_theta", "rotary_emb_base")?.unwrap_or(10_000.0) as f32;
        let share = either("partial_rotary_factor", "rotary_pct")?.unwrap_or(if is_neox { 0.25 } else { 1.0 });
        let width = (head_dim as f64 * share) as usize;
        if width == 0 || width > head_dim || width % 2 == 1 || (width < head_dim && !is_neox) {
            return Err(format!(
                "`partial_rotary_factor` turns {width} of a head's {head_dim} values, which is not supported"
            ));
        }

        // The steps are transformers' own, in f32: its rounding is part of what a model has learned.
        let plain = (0..width).step_by(2).map(|index| theta.powf(index as f32 / width as f32).recip());
        let kind: Option<String> = own.get("rope_type")?.or(own.get("type")?);
        let frequencies = match kind.as_deref().unwrap_or("default") {
            "default" => plain.collect(),
            "linear" => {
                let factor: f32 = own.require("factor")?;
                plain.map(|frequency| frequency / factor).collect()
            }
            "llama3" => {
                let [factor, low, high, context] =
                    ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
                        .map(|key| own.require::<f32>(key));
                let (factor, low, high, context) = (factor?, low?, high?, context?);
                let stretch = |frequency: f32| {
                    let kept = ((context / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - kept) * frequency / factor + kept * frequency
                };
                plain.map(stretch).collect()
            }
            other => {
                return Err(format!(
                    "`rope_type` is `{other}`, which is not supported. These are: default, linear, llama3"
                ));
            }
        };
        Ok(Self { frequencies })
    }

    pub(crate) fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Grows `table`, which holds each position's cosines and then its sines, to cover `positions`.
    pub(crate) fn extend(&self, table: &mut Vec<f32>, positions: usize) {
        for position in table.len() / self.width()..positions {
            let angles = self.frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
            table.extend(angles.clone().map(|angle| angle.cos() as f32).chain(angles.map(|angle| angle.sin() as f32)));
        }
    }
}
