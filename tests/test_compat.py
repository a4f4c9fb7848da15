"""The research scripts' flags and files."""

import io
import json
import re
import shlex
import shutil
from pathlib import Path

import checkpoints
import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
import trl
from binary import write_rows
from fake_hub import serve
from helpers import IGNORE, chat
from peer import Peer, conversational, relative_error
from safetensors.torch import load_file
from test_pack import documents

import tokenmill
from tokenmill.compat import kronfluence, starling

RANKED = [
    {
        "prompt": f"\n\nHuman: {pair['prompt']}\n\nAssistant: ",
        "answers": [{"answer": pair[side]} for side in ("chosen", "rejected", "topic")],
    }
    for pair in checkpoints.example_pairs()[:5]
]


def starling_text(row, answer):
    return f"<s>[INST] {row['prompt'][9:-13]} [/INST] {answer['answer']} </s>"


def test_two_armorm_shards_hold_every_kept_row_once(model, pairs, cli):
    Path("prefs").mkdir()
    data = [pair | {"source": "ab"[index % 4 == 0]} for index, pair in enumerate(pairs)]
    write_rows("prefs/train.jsonl", data)
    shuffled = datasets.Dataset.from_dict({"row": [row for row in range(20) if row % 4]}).shuffle(seed=0)
    expected = torch.tensor(Peer("embed", model).run(list(map(conversational, pairs)))["embeddings"])
    for index in (1, 2):
        flags = [
            "--model_path",
            model,
            "--dataset_path",
            "prefs",
            "--source",
            "a",
            "--n_shards",
            2,
            "--shard_idx",
            index,
        ]
        done = cli("compat", "armorm", *flags, env={"HOME": str(Path.cwd())})
        assert "its shards hold other rows" in done.stderr
        found = load_file(f"data/ArmoRM/embeddings/{Path(model).name}/prefs-a-train-0000{index}-of-00002.safetensors")
        order = list(shuffled.shard(2, index - 1)["row"])
        assert found["row"].tolist() == order and found["prompt_embeddings"].dtype == torch.bfloat16
        assert relative_error(found["embeddings"], expected[order]) < 3e-2


@pytest.mark.parametrize("has_template", [True, False])
@pytest.mark.parametrize("name", ["tatsu-lab/alpaca_farm", "HuggingFaceH4/ultrafeedback_binarized"])
def test_ches_on_its_two_hub_datasets(model, pairs, cli, name, has_template):
    farm = [
        {"instruction": p["prompt"], "input": "", "output_1": p["rejected"], "output_2": p["chosen"], "preference": 2}
        for p in pairs
    ]
    feedback = [p | {side: chat(p["prompt"], p[side])["messages"] for side in ("chosen", "rejected")} for p in pairs]
    parquet = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(feedback), parquet)
    card = b"---\nconfigs: [{config_name: default, data_files: [{split: train_prefs, path: data/train_prefs-*}]}]\n---"
    repos = {
        "datasets/tatsu-lab/alpaca_farm": {
            "alpaca_farm.py": b"raise SystemExit",
            "alpaca_gpt4_preference.json": b"[]",
            "alpaca_human_preference.json": json.dumps(farm).encode(),
        },
        "datasets/HuggingFaceH4/ultrafeedback_binarized": {
            "README.md": card,
            "data/train_prefs-0.parquet": parquet.getvalue(),
        },
    }
    shutil.copytree(model, "tiny", ignore=None if has_template else shutil.ignore_patterns("*.jinja"))
    with serve(repos) as hub:
        flags = ["--model", "tiny", "--dataset", name, "--num_train_samples", 6, "--train_samples_random_seed", 7]
        done = cli("compat", "ches", *flags, "--gpu_id", -1, env=hub.env)
        path = Path("outputs/pref_similarity") / f"tiny_{name.split('/')[1]}" / "results_samples.pt"
        found = torch.load(path, weights_only=True)
        cli(*shlex.split(re.search("native command is: tokenmill (.*)", done.stderr)[1]), env=hub.env)
    assert torch.equal(torch.load(path, weights_only=True)["ches_scores"], found["ches_scores"])
    order = torch.randperm(20, generator=torch.Generator().manual_seed(7))[:6]
    assert torch.equal(found["sample_indices"], order)
    native = tokenmill.similarity(pairs, "tiny", indices=order.tolist()).table
    assert torch.equal(found["ln_ches_scores"], torch.tensor(native["ln_ches"].to_pylist()))
    assert torch.equal(found["minus_normalized_edit_distances"], -torch.tensor(native["edit_distance"].to_pylist()))
    (log,) = path.parent.glob("log_samples_6*")
    assert f"Median: {found['ches_scores'].median()} ," in log.read_text()


def test_columns_that_the_scripts_do_not_read_make_no_difference(model, cli):
    def results(row, ches_only):
        cli("compat", "ches", "--model", model, "--dataset", write_rows("a.jsonl", [row | ches_only]))
        [ches] = Path("outputs").glob("**/*.pt")
        source = write_rows("b.jsonl", [row | {"prompt": "Why?"}])
        cli("compat", "armorm", "--model_path", model, "--dataset_path", source, env={"HOME": str(Path.cwd())})
        [armorm] = Path("data").glob("**/*.safetensors")
        return torch.load(ches, weights_only=True)["ches_scores"].tolist(), load_file(armorm)["embeddings"].tolist()

    pair = {"query": "Why?", "chosen": "Light.", "rejected": "No."}
    more = {"system_prompt": "Be brief.", "history": [["Hello", "Hello"]]}
    assert results(pair | more, {"prompt": "How?"}) == results(pair, {})


@pytest.mark.parametrize("source", ["late.jsonl", "-"])
def test_nor_does_one_that_only_a_late_row_has(model, cli, source):
    pair = {"query": "Why?", "chosen": "Light.", "rejected": "No."}
    content = Path(write_rows("late.jsonl", [pair] * 120 + [pair | {"system": "Be brief."}])).read_text()
    cli("compat", "ches", "--model", model, "--dataset", source, input=content)
    [result] = Path("outputs").glob("**/*.pt")
    assert len(torch.load(result, weights_only=True)["ches_scores"].unique()) == 1


def test_ches_counts_a_tie_as_its_script_does_and_says_so(model, cli):
    source = write_rows("farm.jsonl", [{"instruction": "q", "output_1": "a", "output_2": "b", "preference": 0}])
    done = cli(
        "compat", "ches", "--model", model, "--dataset", source, "--dont_save_logs", "--output_dir", "out", "--json"
    )
    assert json.loads(done.stdout)["warnings"] == {"a tie was counted as a win for `output_2`": 1}
    assert len(list(Path("out").glob("*/*.pt"))) == 1 and not list(Path("out").glob("*/*.log"))


@pytest.mark.parametrize("strategy", ["wrapped", "bfd"])
def test_huginn_packs_each_batch_alone(model, tokenizer, cli, strategy):
    data = documents(100)
    datasets.Dataset.from_list(data).save_to_disk("docs")
    shutil.copytree(model, "tiny")
    flags = ["--tokenizer_name", "tiny", "--dataset_location", "docs", "--save_path", "out", "--max_length", 63]
    cli("compat", "huginn", *flags, "--num_proc", 3, "--batch_size", 16, "--wrapped_packing", strategy == "wrapped")
    (folder,) = Path("out").glob("llama_huginn_preprocessed_data_packed*/tiny/del/dataset")
    found = datasets.load_from_disk(folder)
    ids = datasets.Dataset.from_dict(
        {"input_ids": tokenizer([row["text"].strip() + "<|im_end|>" for row in data])["input_ids"]}
    )
    parts = [trl.pack_dataset(ids.shard(3, index), 64, strategy, {"batch_size": 16}) for index in range(3)]
    expected = [row["input_ids"] for part in parts for row in part]
    assert [row["input_ids"][row["attention_mask"].bool()].tolist() for row in found] == expected
    assert found[:]["input_ids"].shape == (len(expected), 64)


def test_the_native_command_that_huginn_shows_packs_the_same_tokens(model, tokenizer, cli):
    data = [{"text": row["text"].strip()} | chat("Another", "layout") for row in documents(20)]
    datasets.Dataset.from_list(data).save_to_disk("my docs")
    flags = ["--tokenizer_name", model, "--dataset_location", "my docs", "--save_path", "out", "--max_length", 63]
    done = cli("compat", "huginn", *flags)
    words = shlex.split(re.search("native command is: tokenmill (.*)", done.stderr)[1])
    cli(*words)
    found = datasets.load_from_disk(words[words.index("--out") + 1]).with_format("torch")[:]
    expected = sum(tokenizer([row["text"] + "<|im_end|>" for row in data])["input_ids"], [])
    assert found["input_ids"].shape[1] == 64 and found["input_ids"][found["attention_mask"].bool()].tolist() == expected


@torch.no_grad()
def test_starling_writes_a_dict_of_layers_for_each_two_prompts(small, llama2, cli):
    flags = ["--model_name", llama2, "--reward_model", small(labels=1), "--max_length", 60]
    cli("compat", "starling", "--dataset", write_rows("ranked.jsonl", RANKED), *flags)
    found = json.loads(Path("pretrain_rewards.json").read_text())
    assert [(list(batch), len(batch["layer_0"])) for batch in found] == [
        ([f"layer_{n}" for n in range(4)], k) for k in (6, 6, 3)
    ]
    tokenizer, peer = (
        transformers.TokenizersBackend.from_pretrained(llama2, truncation_side="left"),
        Peer("score", small(labels=1)),
    )
    texts = [
        tokenizer.encode(starling_text(row, a), truncation=True, max_length=60)
        for row in RANKED[2:4]
        for a in row["answers"]
    ]
    assert relative_error(found[1]["layer_3"], peer.score(texts, 0, peer.one_row(texts))["scores"]) < 1e-4


def test_starlings_dataset_and_collator(llama2):
    tokenizer = transformers.TokenizersBackend.from_pretrained(llama2, pad_token="<unk>", truncation_side="left")
    dataset = starling.load_multiwise_dataset(write_rows("r.jsonl", RANKED), "val", tokenizer, False, "Llama-2", 128)
    texts = [starling_text(row, answer) for row in RANKED[:2] for answer in row["answers"]]
    expected = tokenizer(texts, add_special_tokens=False, padding="max_length", max_length=128, return_tensors="pt")
    batch = starling.DataCollatorReward()([dataset[0], dataset[1]])
    assert dataset[0]["formatted_answers"] == texts[:3] and batch["labels"].shape == (2, 3, 3)
    assert all(torch.equal(batch[name], expected[name]) for name in ("input_ids", "attention_mask"))


def test_kronfluences_datasets(model, tokenizer, monkeypatch):
    monkeypatch.setattr(kronfluence, "MODEL_NAME", model)
    monkeypatch.setattr(
        kronfluence, "OPENWEBTEXT", write_rows("web.jsonl", [{"text": "a<|im_end|>"}, {"text": "Why " * 600}])
    )
    monkeypatch.setattr(
        kronfluence, "CUSTOM_DATA", write_rows("own.jsonl", [{"prompt": "Why is", "completion": " the sky"}])
    )
    long, short = kronfluence.get_openwebtext_dataset([1, 0])
    assert long["labels"] == tokenizer.encode("Why " * 600)[:512]
    assert short["labels"] == tokenizer.encode("a<|im_end|>") + [IGNORE] * 510
    (row,) = kronfluence.get_custom_dataset()
    assert (
        row["labels"] == [IGNORE] * len(tokenizer.encode("Why is")) + tokenizer.encode(" the sky")
        and row["prompt"] == "Why is"
    )


@pytest.mark.parametrize(
    "others",
    [
        {"responses": ["bad", "good"]},
        {"conversations": [{"from": "human", "value": "Another question"}]},
        {"instruction": "Other", "output_1": "a", "output_2": "b", "preference": 2},
    ],
    ids=lambda others: next(iter(others)),
)
def test_the_scripts_for_pairs_read_no_other_layouts_columns(model, cli, others):
    def values(folder, more):
        Path(folder).mkdir()
        write_rows(
            f"{folder}/train.jsonl", [{"prompt": "Why?", "query": "Why?", "chosen": "good", "rejected": "bad"} | more]
        )
        cli("compat", "armorm", "--model_path", model, "--dataset_path", folder, env={"HOME": str(Path.cwd())})
        cli("compat", "ches", "--model", model, "--dataset", folder, "--output_dir", f"{folder}-ches")
        [embedded] = Path("data").rglob(f"{folder}-train.safetensors")
        [scored] = Path(f"{folder}-ches").rglob("*.pt")
        return load_file(embedded)["embeddings"].tolist(), torch.load(scored)["ches_scores"].tolist()

    assert values("more", others) == values("plain", {})
