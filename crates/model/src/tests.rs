//! Reads that share a pass. The values themselves are compared with transformers' in the Python tests.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use safetensors::tensor::TensorView;
use tokenmill_hub::Repo;

use crate::config::Config;
use crate::families::Architecture;
use crate::modules::body_modules;
use crate::{Checkpoint, Demand, DeviceChoice, Dtype, Engine, Placement, Profile, Read, Readings, Sequence, Work};

const CONFIG: &str = r#"{"model_type": "llama", "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3,
    "num_attention_heads": 2, "vocab_size": 50, "tie_word_embeddings": true}"#;

fn random_engine(folder: &Path) -> Engine {
    let mut random = fastrand::Rng::with_seed(1);
    let modules = body_modules(&Architecture::of(&Config::parse(CONFIG).unwrap()).unwrap(), "model.");
    let mut tensors = Vec::new();
    for module in &modules {
        let shape = &module.shape;
        tensors.push((
            format!("{}.weight", module.name),
            shape,
            Vec::from_iter((0..shape.iter().product()).map(|_| random.f32() - 0.5)),
        ));
    }
    let views = tensors.iter().map(|(name, shape, values)| {
        (name, TensorView::new(safetensors::Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values)).unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.join("model.safetensors")).unwrap();
    std::fs::write(folder.join("config.json"), CONFIG).unwrap();

    let repo = Arc::new(Repo::folder(folder).unwrap());
    let checkpoint = Arc::new(Checkpoint::open(repo.clone(), &repo, None).unwrap());
    let placement = Placement::choose(&checkpoint, DeviceChoice::Cpu, Dtype::F32, None).unwrap();
    let mut engine = Engine::open(checkpoint, &placement, 2).unwrap();
    let demand = Demand { with_lm_head: true, added_tokens: &[], remaining_tokens: None, depth: None };
    engine.prepare(&demand, &AtomicBool::new(false)).unwrap();
    engine
}

fn run(engine: &Engine, sequences: &[Sequence]) -> (Readings, Profile) {
    engine.start(0, &engine.stage(sequences.iter().collect()).unwrap(), &AtomicBool::new(false)).unwrap()().unwrap()
}

#[test]
fn reads_that_share_a_pass_have_the_bits_of_separate_ones() {
    let folder = tempfile::tempdir().unwrap();
    let engine = random_engine(folder.path());
    let reads = vec![
        Read::state(11),
        Read::sum(3..9),
        Read::log_probs(7..12),
        Read::entropies(4..9),
        Read::likeliest(8..12, 3),
        Read::log_probs_after(11, [4, 2].into()),
        Read::states(2..7).after_layers(2).without_final_norm(),
        Read::state(5).after_layers(0),
        Read::sum(0..12).after_layers(2),
        Read::log_probs(1..3).after_layers(1),
    ];
    let sequences = [20, 30].map(|start| Sequence::new((0..6).chain(start..start + 6).collect(), reads.clone()));
    let (together, profile) = run(&engine, &sequences);
    assert_eq!(profile.tokens_computed, 18);
    for (sequence, found) in sequences.iter().zip(together) {
        for (read, found) in reads.iter().zip(found) {
            let (alone, _) = run(&engine, &[Sequence::new(sequence.tokens.clone(), vec![read.clone()])]);
            assert_eq!(found, alone[0][0], "{read:?}");
        }
    }
}

#[test]
fn the_pass_stops_at_the_deepest_layer_that_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let engine = random_engine(folder.path());
    let mlp_flops = [0, 1, 3].map(|layers| {
        let sequence = Sequence::new((0..10).collect(), vec![Read::sum(0..10).after_layers(layers)]);
        run(&engine, &[sequence]).1.work[&Work::Mlp].flops
    });
    let of_layer = 2.0 * 10.0 * 3.0 * 24.0 * 40.0;
    assert_eq!(mlp_flops, [0.0, of_layer, 3.0 * of_layer]);
}
