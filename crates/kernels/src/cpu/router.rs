//! Choosing each row's experts.

use super::Cpu;
use super::buffer::Shared;
use super::routes::Routes;
use super::tensor::Tensor;
use super::workers::{TASK_ROWS, Workers};
use crate::isa::math::{activate, exp};
use crate::isa::{Element, Isa, PANEL, vectors_mut};
use crate::{Activation, Router, RouterScores, RoutesShape, Routing};

pub(super) fn route<S: Isa, A: Element>(
    workers: &mut Workers<S, A>,
    logits: &Tensor,
    router: Router<'_, Cpu>,
) -> Routes {
    let isa = workers.isa;
    let routing = router.routing;
    let top_k = routing.top_k;
    let rows = logits.as_ref().rows;
    let experts = logits.as_ref().width;
    let choice_bias = router.choice_bias.map(|bias| bias.view::<f32>().row(0));
    let expert_scales = router.expert_scales.map(|scales| scales.view::<f32>().row(0));
    let logits = logits.view::<f32>();
    let mut chosen = vec![0; rows * top_k];
    let mut weights = vec![0.0; rows * top_k];
    let shared_chosen = Shared::new(&mut chosen, top_k);
    let shared_weights = Shared::new(&mut weights, top_k);
    workers.run(
        rows.div_ceil(TASK_ROWS),
        #[inline(always)]
        |task, scratch| {
            let scores = scratch.spare.sized(experts.next_multiple_of(PANEL));
            let mut candidates = Vec::with_capacity(experts);
            for row in task * TASK_ROWS..rows.min((task + 1) * TASK_ROWS) {
                scores.copy_from_slice(&logits.row(row)[..scores.len()]);
                let softmax_total = score(isa, routing.scores, scores, experts);
                candidates.clear();
                for (expert, score) in scores[..experts].iter().enumerate() {
                    candidates.push((score / softmax_total + choice_bias.map_or(0.0, |bias| bias[expert]), expert));
                }
                choose(routing, &mut candidates);

                let chosen_total = || candidates.iter().map(|&(_, expert)| scores[expert]).sum::<f32>();
                let total = if routing.normalizes { chosen_total() + LEAST_TOTAL } else { softmax_total };
                // SAFETY: each row is in one task.
                let (chosen, weights) =
                    unsafe { (shared_chosen.part(row, 0, top_k), shared_weights.part(row, 0, top_k)) };
                for (index, &(_, expert)) in candidates.iter().enumerate() {
                    chosen[index] = expert as u32;
                    weights[index] = scores[expert] / total * expert_scales.map_or(1.0, |scales| scales[expert]);
                }
            }
        },
    );

    Routes::new(RoutesShape { rows, top_k, experts }, &chosen, &weights)
}

/// Sigmoids can all be zero. transformers adds the same.
const LEAST_TOTAL: f32 = 1e-20;

/// Turns logits into scores, which are still to be divided by the result.
#[inline(always)]
fn score<S: Isa>(isa: S, kind: RouterScores, logits: &mut [f32], experts: usize) -> f32 {
    match kind {
        RouterScores::Softmax => {
            let max = logits[..experts].iter().copied().fold(f32::MIN, f32::max);
            for values in vectors_mut(logits) {
                isa.store(exp(isa, isa.sub(isa.load(values), isa.splat(max))), values);
            }
            logits[..experts].iter().sum()
        }
        RouterScores::Sigmoid => {
            for values in vectors_mut(logits) {
                isa.store(activate::<S, f32>(isa, Activation::Sigmoid, isa.load(values)), values);
            }
            1.0
        }
    }
}

/// A score, and the expert or group that has it.
type Candidate = (f32, usize);

/// Leaves the chosen ones of all experts.
fn choose(routing: Routing, experts: &mut Vec<Candidate>) {
    if routing.top_groups < routing.groups {
        let size = experts.len() / routing.groups;
        let mut groups = Vec::new();
        for (group, members) in experts.chunks(size).enumerate() {
            let mut members = members.to_vec();
            keep_best(&mut members, 2);
            groups.push((members.iter().map(|(score, _)| score).sum(), group));
        }
        keep_best(&mut groups, routing.top_groups);
        experts.retain(|&(_, expert)| groups.iter().any(|&(_, group)| group == expert / size));
    }
    keep_best(experts, routing.top_k);
}

fn keep_best(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, |a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        candidates.truncate(count);
    }
    candidates.sort_unstable_by_key(|&(_, index)| index);
}
