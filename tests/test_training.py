"""Results in the hands of TRL and transformers."""

import gc
import math
import pickle
import shutil
from pathlib import Path

import checkpoints
import datasets
import peft
import pyarrow.parquet as pq
import pytest
import torch
import transformers
import trl
from checkpoints import PAIRS
from helpers import IGNORE, altered, assert_close, chat, rows
from peer import relative_error

import tokenmill
import tokenmill.trl
from tokenmill.collators import KWiseCollator, PackedCollator

ONE_STEP = {"output_dir": "run", "max_steps": 1, "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}


def test_logprobs_are_trls_reference_values_and_spare_its_reference_pass(model, tokenizer, pairs):
    pairs += [{"prompt": "Why? ", "chosen": "\n\nBecause", "rejected": " the sky"}]
    converted = tokenmill.convert(pairs).to_dataset()
    config = trl.DPOConfig(**ONE_STEP, precompute_ref_log_probs=True)
    expected = trl.DPOTrainer(model, args=config, train_dataset=converted, processing_class=tokenizer).train_dataset
    dataset = tokenmill.trl.preference_dataset(pairs, tokenmill.logprobs(pairs, model))
    assert all(relative_error(list(dataset[name]), list(expected[name])) < 1e-5 for name in tokenmill.trl.COLUMNS)

    # The policy has moved away from the reference, or the loss would be log 2 whatever the reference values are.
    policies = [transformers.AutoModelForCausalLM.from_pretrained(model) for _ in range(3)]
    for policy in policies[:2]:
        policy.lm_head.weight.data *= 1.2
    passes = []
    policies[0].model.register_forward_hook(lambda *_: passes.append(1))
    ours = tokenmill.trl.DPOTrainer(
        policies[0], trl.DPOConfig(**ONE_STEP), train_dataset=dataset, processing_class=tokenizer
    )
    theirs = trl.DPOTrainer(
        policies[1], policies[2], trl.DPOConfig(**ONE_STEP), train_dataset=converted, processing_class=tokenizer
    )
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, rel=1e-4)
    assert len(passes) == 1 and ours.ref_model is None
    expected = theirs.evaluate(converted)["eval_loss"]
    assert ours.evaluate(dataset)["eval_loss"] == pytest.approx(expected, rel=1e-3)
    assert ours.evaluate({"held": dataset})["eval_held_loss"] == pytest.approx(expected, rel=1e-3)


def test_pairs_that_select_has_swapped_are_trained_on_as_swapped(model, tokenizer, pairs):
    dataset = tokenmill.trl.preference_dataset(pairs, tokenmill.logprobs(pairs, model))
    rated = dataset.add_column("reward", [[0, 1]] * len(dataset))
    swapped = tokenmill.select(rated, by="reward", keep="all").to_dataset()
    assert list(swapped["chosen_ids"]) == list(dataset["rejected_ids"])
    trainer = tokenmill.trl.DPOTrainer(
        model, trl.DPOConfig(**ONE_STEP), train_dataset=swapped, processing_class=tokenizer
    )
    assert trainer.train().training_loss == pytest.approx(math.log(2), rel=1e-3)


def test_reference_values_for_longer_texts_than_the_trainer_sees_are_refused(model, tokenizer):
    tokenmill.logprobs(PAIRS, model, out="reference.parquet")
    dataset = tokenmill.trl.preference_dataset(PAIRS, "reference.parquet")
    with pytest.raises(tokenmill.UsageError, match="--max-length 70"):
        tokenmill.trl.DPOTrainer(
            model, trl.DPOConfig(**ONE_STEP, max_length=70), train_dataset=dataset, processing_class=tokenizer
        )


def test_reference_values_outlive_their_model_object_and_displace_older_ones(model, tokenizer, pairs):
    pairs = [pair | {"ref_chosen_logps": 1.0} for pair in pairs]
    result = tokenmill.logprobs(pairs, tokenmill.Model(model, tokenizer=tokenizer))
    assert rows(pickle.loads(pickle.dumps(result))) == rows(result)
    gc.collect()
    dataset = tokenmill.trl.preference_dataset(pairs, result, keep="ref_chosen_logps")
    assert list(dataset["ref_chosen_logps"]) == result.table["ref_chosen_logps"].to_pylist()
    assert set(dataset["source_ref_chosen_logps"]) == {1.0}


def test_a_tokenizer_that_was_only_in_memory_is_asked_for_and_taken(model, tokenizer, pairs):
    tokenmill.logprobs(pairs, tokenmill.Model(model, tokenizer=tokenizer), out="values.parquet")
    gc.collect()
    with pytest.raises(tokenmill.UsageError, match="Pass it, or its folder, as `tokenizer`"):
        tokenmill.trl.preference_dataset(pairs, "values.parquet")
    dataset = tokenmill.trl.preference_dataset(pairs, "values.parquet", tokenizer=tokenizer)
    assert dataset.to_list() == tokenmill.trl.preference_dataset(pairs, tokenmill.logprobs(pairs, model)).to_list()


def test_what_the_trainer_cannot_take_is_refused_with_a_remedy(model, tokenizer, pairs):
    with pytest.raises(tokenmill.Error, match="cut a prompt differently.*drop"):
        tokenmill.trl.preference_dataset(pairs, tokenmill.logprobs(pairs, model, max_length=60, overflow="left"))
    stream = tokenmill.trl.preference_dataset(pairs, tokenmill.logprobs(pairs, model)).to_iterable_dataset()
    with pytest.raises(tokenmill.UsageError, match="must be a `Dataset`"):
        tokenmill.trl.DPOTrainer(model, trl.DPOConfig(**ONE_STEP), train_dataset=stream, processing_class=tokenizer)


def test_reference_values_of_pairs_that_the_models_positions_have_cut(small):
    pairs = [{"prompt": "Why?", "chosen": "So it is. " * 40, "rejected": "No"}]
    result = tokenmill.logprobs(pairs, small("gpt2", max_position_embeddings=64), max_length=128, overflow="right")
    [row] = tokenmill.trl.preference_dataset(pairs, result)
    assert len(row["prompt_ids"] + row["chosen_ids"]) == 64


def test_reference_values_whose_file_was_replaced_are_refused(model, pairs):
    first, _ = (tokenmill.logprobs(pairs, model, out="reference.parquet", overwrite=True) for _ in range(2))
    with pytest.raises(tokenmill.UsageError, match="no longer the file"):
        tokenmill.trl.preference_dataset(pairs, first)


def test_trl_takes_a_step_on_packed_rows_with_the_right_positions(model, tokenizer, pairs):
    tokenmill.pack([chat(pair["prompt"], pair["chosen"]) for pair in pairs], model, 256, no_pad=True, out="packed")
    packed = datasets.load_from_disk("packed")
    config = trl.SFTConfig(**ONE_STEP, padding_free=True, max_length=None, per_device_train_batch_size=2)
    trainer = trl.SFTTrainer(model, config, train_dataset=packed, processing_class=tokenizer)
    batch = trainer.data_collator([trainer.train_dataset[0], trainer.train_dataset[1]])
    assert batch["position_ids"][0].tolist() == [
        at for row in packed.take(2) for n in row["seq_lengths"] for at in range(n)
    ]
    assert batch["labels"][0].tolist() == packed[0]["labels"] + packed[1]["labels"]
    assert 0 < trainer.train().training_loss < 20


@torch.no_grad()
def test_the_collators_give_the_loss_of_the_texts_alone(model, pairs):
    network, tokenized = (
        transformers.AutoModelForCausalLM.from_pretrained(model),
        rows(tokenmill.tokenize(pairs[:4], model)),
    )
    texts = [(ids, labels) for row in tokenized for ids, labels in zip(row["input_ids"], row["labels"], strict=True)]
    counts = [sum(label != IGNORE for label in labels) for _, labels in texts]
    losses = [network(torch.tensor([ids]), labels=torch.tensor([labels])).loss for ids, labels in texts]
    expected = float(sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts))
    stacked = KWiseCollator(pad_token_id=2)(tokenized)
    assert stacked.pop("counts").tolist() == [2] * 4 and float(network(**stacked).loss) == pytest.approx(
        expected, rel=1e-5
    )
    packed = PackedCollator()(rows(tokenmill.pack(pairs[:4], model, 256, responses="all")))
    assert float(network(**packed).loss) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
def test_single_chats_are_stacked_as_transformers_pads_them(model, tokenizer, form):
    tokenized = tokenmill.tokenize([chat("a", "b"), chat("Why? " * 9, "c")], model).to_dataset()
    stacked = KWiseCollator(tokenizer.pad_token_id)(list(tokenized.with_format(form)))
    expected = transformers.DataCollatorForSeq2Seq(tokenizer)(list(tokenized.remove_columns("row")))
    assert stacked.pop("counts").tolist() == [1, 1]
    assert stacked.keys() == expected.keys() and all(stacked[name].equal(expected[name]) for name in stacked)


def test_packed_rows_tell_a_recurrent_layer_where_sequences_start(model, pairs):
    packed = rows(tokenmill.pack(pairs[:4], model, 256, responses="all", no_pad=True))
    ours = PackedCollator()(packed)
    theirs = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(pad_token_id=2, padding_free=True)(packed)
    assert ours["seq_idx"].equal(theirs["seq_idx"]) and ours["max_length_q"] == theirs["max_length_q"]
    assert ours["cu_seq_lens_q"].equal(theirs["cu_seq_lens_q"].unique())


def first_loss(model, dataset, **settings):
    config = trl.DPOConfig(**ONE_STEP | settings)
    return tokenmill.trl.DPOTrainer(str(model), config, train_dataset=dataset, eval_dataset=dataset).evaluate()[
        "eval_loss"
    ]


@pytest.mark.parametrize(
    "options",
    [{}, {"system": "Be brief.", "chat_template": "chatml", "bos": "add"}, {"max_length": 40, "overflow": "right"}],
)
def test_the_trainer_has_the_very_ids_that_were_scored(llama2, options):
    """Before any step the policy is the reference, so only then is the loss log 2."""
    data = [
        {"q": f"Add  {index}\n\n  12.", "chosen": f" It is  {index + 12}. " * 9, "rejected": "No."}
        for index in range(9)
    ]
    values = tokenmill.logprobs(data, llama2, column={"prompt": "q"}, split="train[1:]", sample=4, **options)
    dataset = tokenmill.trl.preference_dataset(data, values)
    assert len(dataset) == 4 and first_loss(llama2, dataset) == pytest.approx(math.log(2), abs=1e-4)


def test_values_that_would_mean_something_else_are_refused(model, llama2, pairs):
    values = tokenmill.logprobs(pairs[:4], model)
    dataset = tokenmill.trl.preference_dataset(pairs[:4], values)
    for message, attempt in {
        "another input": lambda: tokenmill.trl.preference_dataset(pairs[3::-1], values),
        "system prompt": lambda: tokenmill.trl.preference_dataset(pairs, values, system="Be brief."),
        "template has changed": lambda: tokenmill.trl.preference_dataset(pairs, values, chat_template="starling-yi"),
        "ld_alpha": lambda: first_loss(model, dataset, ld_alpha=0.5),
        "another tokenizer": lambda: first_loss(llama2, dataset),
        "lacks": lambda: first_loss(model, dataset.remove_columns("prompt_ids")),
    }.items():
        with pytest.raises(tokenmill.Error, match=message):
            attempt()


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize("pad_of_config", [None, 0])
def test_scores_are_those_of_a_reward_trainer_with_an_adapter_on_strings(model, engine, pad_of_config):
    """The trainer pads with the tokenizer's token, which here is the EOS that it ends each text with."""
    base = str(altered(model, lambda config: config | {"pad_token_id": pad_of_config}))
    data = [{"prompt": "Why is that? ", "chosen": "Because it is", "rejected": "No idea"}]
    config = trl.RewardConfig(**ONE_STEP, learning_rate=0.01)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"])
    trainer = trl.RewardTrainer(base, config, train_dataset=datasets.Dataset.from_list(data), peft_config=lora)
    trainer.train()
    trainer.save_model("adapter")
    with torch.no_grad():
        batch = trainer.data_collator(list(trainer.train_dataset))
        expected = trainer.model.eval()(**batch).logits.T

    for tokenizer in (None, base):
        adapter = tokenmill.Model("adapter", engine=engine, tokenizer=tokenizer, chat_template="none")
        assert_close(tokenmill.score(data, adapter, read_at="non-pad"), {"scores": expected})
        assert "ends in the pad token" in str(tokenmill.score(data, adapter))


def test_transcripts_get_the_ids_that_a_reward_trainer_gives_their_strings(llama2):
    tokenizer = transformers.TokenizersBackend.from_pretrained(llama2)
    network = checkpoints.small("llama", labels=1, vocab_size=len(tokenizer))
    base = checkpoints.save(network, "base", tokenizer)
    opening = "\n\nHuman: Hello\n\nAssistant: Hi.\n\nHuman: What is 2 + 2?\n\nAssistant:"
    data = [{"chosen": f"{opening} Four", "rejected": f"{opening} Five"}]
    config, dataset = trl.RewardConfig(**ONE_STEP), datasets.Dataset.from_list(data)
    [expected] = trl.RewardTrainer(base, config, train_dataset=dataset, processing_class=tokenizer).train_dataset
    [found] = tokenmill.tokenize(data, base, chat_template="transcript").table.to_pylist()
    assert found["input_ids"] == [expected["chosen_ids"], expected["rejected_ids"]]
    learned = tokenizer.convert_ids_to_tokens([label for label in found["labels"][0] if label != IGNORE])
    assert "".join(learned) == "▁Hi.▁Four</s>"
    [unended] = tokenmill.tokenize(data, base, chat_template="transcript", no_eos=True).table.to_pylist()
    assert unended["input_ids"][0] == expected["chosen_ids"][:-1]
    assert "`chat_template='transcript'`" in str(tokenmill.tokenize(data, base, chat_template="none"))


def test_a_trainers_folder_without_a_final_model_names_the_last_checkpoint(model):
    for step in (900, 1000):
        shutil.copytree(model, f"run/checkpoint-{step}")
    Path("run/config.yaml").write_text("steps: 2000")
    for keywords in ({}, {"engine": "transformers"}, {"model": model, "tokenizer": "run"}):
        with pytest.raises(tokenmill.Error, match="the last is checkpoint-1000"):
            tokenmill.embed(PAIRS, **{"model": "run"} | keywords)
    shutil.copytree(model, "run", dirs_exist_ok=True)
    assert rows(tokenmill.tokenize(PAIRS, "run")) == rows(tokenmill.tokenize(PAIRS, model))


def test_merged_shards_keep_the_date_that_was_scored(model, cli):
    Path("t.jinja").write_text("{{ strftime_now('%d') }}{% for turn in messages %} {{ turn.content }}{% endfor %}")
    flags = ["--model", model, "--chat-template", "t.jinja", "--per-token", "--limit", 2, "--out", "out.parquet"]
    # These two zones are 26 hours apart, so they never have one date.
    cli("logprobs", PAIRS, *flags, "--shard", "1/1", env={"TZ": "<-12>12"})
    cli("merge", "--out", "out.parquet", env={"TZ": "<+14>-14"})
    dataset = tokenmill.trl.preference_dataset(PAIRS, "out.parquet")
    scored = pq.read_table("out.parquet")["input_ids"].to_pylist()
    assert [row["prompt_ids"] + row["chosen_ids"] for row in dataset] == [chosen for chosen, _ in scored]
