//! Rotary position embeddings. The steps are transformers' own, in f32: its rounding is part of what a model has learned.

use std::f32::consts::TAU;
use std::sync::Arc;

use crate::config::{Config, Result};

const LAYER_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];
const KINDS: &str = "default, linear, dynamic, llama3, yarn, longrope, proportional";
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    frequencies: Arc<[f32]>,
    /// The frequencies of a text that has more than this many tokens, at all its positions.
    long: Option<(usize, LongFrequencies)>,
    /// It multiplies the values that are turned.
    amplitude: f32,
    /// `beta` and `period`, where queries grow by `1 + beta * ln(1 + position / period)`, rounding the quotient down.
    query_growth: Option<(f32, usize)>,
}

#[derive(Clone, Debug, PartialEq)]
enum LongFrequencies {
    Fixed(Arc<[f32]>),
    /// Dynamic NTK scaling, where the base grows with the text's length.
    Growing {
        theta: f32,
        factor: f32,
    },
}

/// The config's keys for one RoPE, in transformers 5's spelling.
pub(crate) struct RopeParameters {
    own: Config,
    theta: f32,
    /// Of each head, to be turned.
    share: f64,
    pub kind: String,
    context: f64,
    /// The context before it was stretched.
    original_context: f64,
}

impl RopeParameters {
    /// Reads transformers 5's `rope_parameters`, or the older `rope_scaling` with its keys beside it.
    pub fn of(config: &Config) -> Result<Self> {
        let scaling = config.section("rope_scaling")?;
        let own = if scaling.fields.is_empty() { config.section("rope_parameters")? } else { scaling };
        if let Some(key) = LAYER_TYPES.iter().find(|key| own.fields.contains_key(**key)) {
            return Err(format!("`rope_parameters` has `{key}`, and this architecture has one RoPE for all layers"));
        }
        let theta = config.get("rope_theta")?.unwrap_or(10_000.0);
        let mut parameters = Self::new(config, own, theta)?;
        parameters.original_context = config.get(ORIGINAL_CONTEXT)?.unwrap_or(parameters.original_context);
        Ok(parameters)
    }

    /// For a family whose sliding and full layers differ. The older `rope_scaling` is for the full ones alone.
    pub fn of_layer(config: &Config, slides: bool, theta: f32) -> Result<Self> {
        let by_type = config.section("rope_parameters")?;
        if let Some(key) = by_type.fields.keys().find(|key| !LAYER_TYPES.contains(&key.as_str())) {
            return Err(format!(
                "`rope_parameters` has `{key}`, where this architecture has one entry for each layer type"
            ));
        }
        let mut own = by_type.section(LAYER_TYPES[usize::from(slides)])?;
        if !slides {
            own.fields.extend(config.section("rope_scaling")?.fields);
        }
        // transformers looks for it only beside the layer types.
        own.fields.remove("truncate");
        Self::new(config, own, theta)
    }

    fn new(config: &Config, own: Config, theta: f32) -> Result<Self> {
        let share = own.get("partial_rotary_factor")?.or(config.nullable("partial_rotary_factor")?);
        let context = config.require("max_position_embeddings")?;
        Ok(Self {
            theta: own.get("rope_theta")?.unwrap_or(theta),
            share: share.unwrap_or(1.0),
            kind: own.get("rope_type")?.or(own.get("type")?).unwrap_or_else(|| "default".into()),
            context,
            original_context: own.get(ORIGINAL_CONTEXT)?.unwrap_or(context),
            own,
        })
    }

    /// For a family that may turn only the leading part of a head.
    pub fn partial(&self, head_dim: usize) -> Result<Rope> {
        let is_proportional = self.kind == "proportional";
        let width = if is_proportional { head_dim } else { (head_dim as f64 * self.share) as usize };
        if width == 0 || width > head_dim || width % 2 == 1 {
            return Err(unsupported_width(width, head_dim));
        }
        let periods = Vec::from_iter(periods(self.theta, width));
        let plain = periods.iter().map(|period| period.recip());
        let rope = |frequencies| Rope { frequencies, long: None, amplitude: 1.0, query_growth: None };
        Ok(match self.kind.as_str() {
            "default" => rope(plain.collect()),
            "linear" => {
                let factor: f32 = self.own.require("factor")?;
                rope(plain.map(|frequency| frequency / factor).collect())
            }
            "dynamic" => {
                let long = LongFrequencies::Growing { theta: self.theta, factor: self.own.require("factor")? };
                Rope { long: Some((self.context as usize, long)), ..rope(plain.collect()) }
            }
            "proportional" => {
                let factor: f32 = self.own.get("factor")?.unwrap_or(1.0);
                let turned = (self.share * head_dim as f64) as usize / 2;
                rope(
                    plain
                        .enumerate()
                        .map(|(pair, frequency)| if pair < turned { frequency / factor } else { 0.0 })
                        .collect(),
                )
            }
            "llama3" => {
                let factor: f32 = self.own.require("factor")?;
                let low: f32 = self.own.require("low_freq_factor")?;
                let high: f32 = self.own.require("high_freq_factor")?;
                let stretch = |frequency: f32| {
                    let kept =
                        ((self.original_context as f32 / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - kept) * frequency / factor + kept * frequency
                };
                rope(plain.map(stretch).collect())
            }
            "yarn" => Rope { amplitude: self.yarn_amplitude()?, ..rope(self.yarn_frequencies(&periods)?) },
            "longrope" => {
                let growth = self.factor()?.max(1.0).ln() / self.original_context.ln();
                let long = LongFrequencies::Fixed(self.stretched(&periods, "long_factor")?);
                Rope {
                    long: Some((self.original_context as usize, long)),
                    amplitude: self.own.get("attention_factor")?.unwrap_or((1.0 + growth).sqrt() as f32),
                    ..rope(self.stretched(&periods, "short_factor")?)
                }
            }
            other => return Err(format!("`rope_type` is `{other}`, which is not supported. These are: {KINDS}")),
        })
    }

    /// For a family that always turns the whole head.
    pub fn whole(&self, head_dim: usize) -> Result<Rope> {
        let rope = self.partial(head_dim)?;
        if rope.width() == head_dim { Ok(rope) } else { Err(unsupported_width(rope.width(), head_dim)) }
    }

    /// As [`RopeParameters::whole`], with Llama 4's queries, which grow with their position.
    pub fn with_growing_queries(&self, head_dim: usize) -> Result<Rope> {
        let own_context = self.own.size(ORIGINAL_CONTEXT)?;
        // transformers lets the config's outer value replace this one, for these kinds alone.
        let is_replaced = ["llama3", "yarn", "longrope"].contains(&self.kind.as_str());
        let context = if is_replaced { (self.original_context as usize).max(1) } else { own_context };
        let growth = (self.own.require("llama_4_scaling_beta")?, context);
        Ok(Rope { query_growth: Some(growth), ..self.whole(head_dim)? })
    }

    /// Models' cards have users turn YaRN on without raising `max_position_embeddings`.
    pub fn stretched_context(&self) -> Option<usize> {
        if self.kind == "yarn" { Some((self.factor().ok()? * self.original_context) as usize) } else { None }
    }

    fn factor(&self) -> Result<f64> {
        Ok(self.own.get("factor")?.unwrap_or(self.context / self.original_context))
    }

    /// A setting for which 0 means the same as none.
    fn nonzero(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.own.get(key)?.filter(|&value| value != 0.0))
    }

    /// Pairs that turn often within the original context keep their frequency, and slow ones are stretched.
    fn yarn_frequencies(&self, periods: &[f32]) -> Result<Arc<[f32]>> {
        let width = 2.0 * periods.len() as f64;
        let pair_with = |turns: f64| {
            width * (self.original_context / (turns * std::f64::consts::TAU)).ln() / (2.0 * f64::from(self.theta).ln())
        };
        let mut low = pair_with(self.nonzero("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_with(self.nonzero("beta_slow")?.unwrap_or(1.0));
        // Null turns it off.
        let truncates = if self.own.fields.contains_key("truncate") { self.own.flag("truncate")? } else { true };
        if truncates {
            low = low.floor();
            high = high.ceil();
        }
        let low = low.max(0.0);
        let high = high.min(width - 1.0);
        let span = if high == low { 0.001 } else { high - low };
        let factor = self.factor()? as f32;
        let blend = |(pair, period): (usize, &f32)| {
            let kept = 1.0 - ((pair as f32 - low as f32) / span as f32).clamp(0.0, 1.0);
            (factor * period).recip() * (1.0 - kept) + period.recip() * kept
        };
        Ok(periods.iter().enumerate().map(blend).collect())
    }

    fn yarn_amplitude(&self) -> Result<f32> {
        let stretch = self.factor()?.max(1.0).ln();
        let amplitude = |mscale: f64| 0.1 * mscale * stretch + 1.0;
        let implied = match self.nonzero("mscale")?.zip(self.nonzero("mscale_all_dim")?) {
            Some((mscale, of_all)) => amplitude(mscale) / amplitude(of_all),
            None => amplitude(1.0),
        };
        Ok(self.own.get("attention_factor")?.unwrap_or(implied) as f32)
    }

    fn stretched(&self, periods: &[f32], key: &str) -> Result<Arc<[f32]>> {
        let factors: Vec<f32> = self.own.require(key)?;
        if factors.len() != periods.len() {
            return Err(format!("`{key}` has {} entries, and RoPE turns {} pairs", factors.len(), periods.len()));
        }
        Ok(factors.iter().zip(periods).map(|(factor, period)| (factor * period).recip()).collect())
    }
}

impl Rope {
    /// How many of a head's leading values it turns.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// The length of the shortest text that has the frequencies of one of this length.
    pub fn shortest_alike(&self, length: usize) -> usize {
        match self.long {
            Some((threshold, LongFrequencies::Fixed(_))) if length > threshold => threshold + 1,
            Some((threshold, LongFrequencies::Growing { .. })) if length > threshold => length,
            _ => 0,
        }
    }

    /// Those of the queries and of the keys, in a text of this length.
    pub fn for_text(&self, length: usize) -> [Self; 2] {
        let frequencies = match self.long {
            Some((threshold, LongFrequencies::Fixed(ref long))) if length > threshold => long.clone(),
            Some((threshold, LongFrequencies::Growing { theta, factor })) if length > threshold => {
                let width = self.width();
                let stretch = factor * length as f32 / threshold as f32 - (factor - 1.0);
                let grown_theta = theta * stretch.powf(width as f32 / (width as f32 - 2.0));
                periods(grown_theta, width).map(f32::recip).collect()
            }
            _ => self.frequencies.clone(),
        };
        [self.query_growth, None].map(|query_growth| Self {
            frequencies: frequencies.clone(),
            long: None,
            amplitude: self.amplitude,
            query_growth,
        })
    }

    /// Each position's cosines and then its sines.
    pub fn table(&self, positions: usize) -> Vec<f32> {
        let mut table = Vec::with_capacity(positions * self.width());
        for position in 0..positions {
            let growth = self.query_growth.map_or(0.0, |(beta, period)| beta * ((position / period) as f32).ln_1p());
            let amplitude = self.amplitude * (1.0 + growth);
            let angles = self.frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
            table.extend(angles.clone().map(|angle| angle.cos() as f32 * amplitude));
            table.extend(angles.map(|angle| angle.sin() as f32 * amplitude));
        }
        table
    }
}

/// The positions in which each pair turns by one radian.
fn periods(theta: f32, width: usize) -> impl Iterator<Item = f32> {
    (0..width).step_by(2).map(move |index| theta.powf(index as f32 / width as f32))
}

fn unsupported_width(width: usize, head_dim: usize) -> String {
    format!("`partial_rotary_factor` turns {width} of a head's {head_dim} values, which is not supported")
}
