//! Making sure that a job leaves out no part of a checkpoint that could change its values.

use std::collections::BTreeSet;

use crate::checkpoint::{LM_HEADS, body_prefixes};
use crate::heads::REWARD_MODULES;
use crate::{Checkpoint, Result, RewardHead};

/// What a job puts on top of the body.
#[derive(Clone, Copy)]
pub enum Head<'a> {
    /// It reads hidden states, which no head can change.
    None,
    Language,
    Reward(&'a RewardHead),
}

/// Refuses a tensor that may belong to the body or to the job's head but is not used.
///
/// Returns the unknown tensors that cannot change the job's values, which the user should hear of.
pub fn check_unused_tensors<'a>(checkpoint: &'a Checkpoint, head: Head<'_>) -> Result<Vec<&'a str>> {
    let weights = &checkpoint.weights;
    let body = &checkpoint.body_tensors;
    let of_head: BTreeSet<String> = match head {
        Head::None => BTreeSet::new(),
        Head::Language => weights.check_linear(&checkpoint.lm_head()?)?.into_iter().collect(),
        Head::Reward(head) => head.tensors.clone(),
    };
    let prefixes = body_prefixes(weights, checkpoint.spec());

    let mut ignored = Vec::new();
    for name in weights.names() {
        if body.contains(name)
            || of_head.contains(name)
            || checkpoint.is_never_read(name)
            || is_of_another_head(checkpoint, name, head)
        {
            continue;
        }
        if is_copy_of_body(checkpoint, &prefixes, name)? {
            continue;
        }
        // transformers runs as many layers as the config has, so a checkpoint may well hold more.
        let is_spare_layer = checkpoint.layer_of(name).is_some();
        if is_spare_layer {
            ignored.push(name);
        } else if checkpoint.is_in_body(name) {
            return Err(checkpoint.unused_tensor(name));
        } else if let Head::None = head {
            ignored.push(name);
        } else {
            let used: Vec<_> = of_head.iter().map(|name| format!("`{name}`")).collect();
            return Err(weights.fault(format!(
                "the checkpoint has a tensor `{name}` that would be left out. The head that was found is only {}",
                used.join(", ")
            )));
        }
    }
    Ok(ignored)
}

/// A checkpoint may have both an LM head and a reward head, of which a job uses at most one.
fn is_of_another_head(checkpoint: &Checkpoint, name: &str, head: Head<'_>) -> bool {
    let is_language = name.split('.').any(|part| LM_HEADS.contains(&part));
    let classifier = checkpoint.spec().encoder.iter().flat_map(|encoder| &encoder.classifier);
    let is_classifier =
        classifier.filter_map(|step| step.module(&checkpoint.prefix)).any(|module| name.starts_with(&module));
    let is_reward = is_classifier || name.split('.').next().is_some_and(|module| REWARD_MODULES.contains(&module));
    match head {
        Head::None => is_language || is_reward,
        Head::Language => is_reward,
        Head::Reward(_) => is_language,
    }
}

/// A class that keeps the body in two attributes, as Starling's does, saves it under both.
fn is_copy_of_body(checkpoint: &Checkpoint, prefixes: &[&str], name: &str) -> Result<bool> {
    for prefix in prefixes.iter().filter(|prefix| **prefix != checkpoint.prefix) {
        if let Some(rest) = name.strip_prefix(prefix)
            && checkpoint.weights.open_alike(name, &format!("{}{rest}", checkpoint.prefix))?
        {
            return Ok(true);
        }
    }
    Ok(false)
}
