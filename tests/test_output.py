"""Each format in its own reader, what lies beside a result, and joining shards."""

import csv
import json
import os
import re
import warnings
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from binary import read_rows, write_rows
from checkpoints import PAIRS
from helpers import chat, rows
from safetensors.torch import load_file
from test_pack import documents

import tokenmill


def megatron(path):
    # Other parts of Megatron, which its package imports, use a decorator that PyTorch no longer has.
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch("torch.jit.script", lambda function: function, create=True),
    ):
        from megatron.core.datasets.indexed_dataset import IndexedDataset
    dataset = IndexedDataset(str(path).removesuffix(".bin"))
    assert dataset.document_indices.tolist() == list(range(len(dataset) + 1))
    return [ids.tolist() for ids in dataset[:]]


def from_tensors(tensors):
    return [
        dict(zip(tensors, values, strict=True)) for values in zip(*(t.tolist() for t in tensors.values()), strict=True)
    ]


def from_csv(path):
    with open(path, newline="") as file:
        return [{name: json.loads(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


READERS = {
    ".parquet": lambda path: pq.read_table(path).to_pylist(),
    ".jsonl": read_rows,
    ".csv": from_csv,
    ".safetensors": lambda path: from_tensors(load_file(path)),
    ".pt": lambda path: from_tensors(torch.load(path, weights_only=True)),
    "": lambda path: datasets.load_from_disk(path).to_list(),
}


@pytest.mark.parametrize("suffix", READERS)
def test_a_format_holds_the_rows_and_its_shards_merge(model, pairs, suffix):
    options = {"max_length": 75, "pad": True}
    expected = tokenmill.tokenize(pairs, model, **options)
    tokenmill.tokenize(PAIRS, model, out=f"whole{suffix}", **options)
    assert READERS[suffix](f"whole{suffix}") == rows(expected)
    for index in (3, 1, 2):
        tokenmill.tokenize(PAIRS, model, out=f"out{suffix}", shard=f"{index}/3", **options)
    assert Path(f"out-00002-of-00003{suffix}").exists()
    merged = tokenmill.merge(sorted(Path().glob("out-*"), reverse=True), out=f"out{suffix}")
    assert READERS[suffix](f"out{suffix}") == rows(expected)
    assert [row.row for row in merged.dropped] == [row.row for row in expected.dropped] != []
    assert merged.summary["counts"] == expected.summary["counts"]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet", ".pt"])
def test_a_merge_has_the_quartiles_of_all_its_shards_scores(small, pairs, suffix):
    data = [pair | {"tokens": 10**6} for pair in pairs]
    model = small(labels=2)
    for shard in ("1/2", "2/2"):
        tokenmill.score(data, model, also="similarity", keep="tokens", shard=shard, out=f"out{suffix}")
    whole = tokenmill.score(data, model, also="similarity")
    found = tokenmill.merge(f"out{suffix}", out=f"out{suffix}").summary["statistics"]
    assert found.keys() == whole.summary["statistics"].keys()
    assert found["tokens"] == whole.summary["statistics"]["tokens"]
    columns = whole.table.to_pydict()
    for title, values in [("scores: LABEL_1", np.array(columns["scores"])[..., 1]), ("ches", columns["ches"])]:
        quartiles = [found[title][name] for name in ("min", "q25", "median", "q75", "max")]
        assert quartiles == pytest.approx(np.quantile(values, [0, 0.25, 0.5, 0.75, 1]))


@pytest.mark.parametrize("suffix", READERS)
def test_shards_that_have_no_rows_merge(model, pairs, suffix):
    for shard in ("1/2", "2/2"):
        tokenmill.tokenize(pairs, model, max_length=5, shard=shard, out=f"out{suffix}")
    merged = tokenmill.merge(f"out{suffix}", out=f"out{suffix}")
    assert READERS[suffix](f"out{suffix}") == []
    assert [row.row for row in merged.dropped] == list(range(len(pairs)))


@pytest.mark.parametrize("suffix", ["", ".parquet"])
def test_shards_that_have_no_rows_keep_their_types(model, pairs, suffix):
    for shard in ("1/2", "2/2"):
        tokenmill.tokenize(pairs, model, max_length=5, shard=shard, out=f"out{suffix}")
    tokenmill.merge(sorted(Path().glob("out-*")), out="merged.parquet")
    assert pq.read_schema("merged.parquet") == tokenmill.tokenize(pairs, model).table.schema


def test_tensors_that_are_merged_into_a_table_name_their_labels(small, pairs):
    for shard in ("1/2", "2/2"):
        tokenmill.score(pairs, small(labels=2), shard=shard, out="out.safetensors")
    tokenmill.merge(sorted(Path().glob("out-*")), out="out.parquet")
    assert json.loads(pq.read_schema("out.parquet").field("scores").metadata[b"labels"]) == ["LABEL_0", "LABEL_1"]


def test_a_merge_has_the_notes_that_all_its_shards_have(model, pairs):
    for shard in ("1/2", "2/2"):
        tokenmill.pack(pairs, model, 70, shard=shard, out="out.jsonl")
    expected = tokenmill.pack(pairs, model, 70).summary["notes"]
    assert tokenmill.merge("out.jsonl", out="out.jsonl").summary["notes"] == expected and len(expected) > 1


@pytest.mark.parametrize("held_as", [list, datasets.Dataset.from_list])
def test_shards_of_other_rows_in_memory_do_not_merge(pairs, held_as):
    tokenmill.convert(held_as(pairs), shard="1/2", out="out.jsonl")
    for other in (pairs[::-1], pairs + pairs):
        tokenmill.convert(held_as(other), shard="2/2", out="out.jsonl", overwrite=True)
        with pytest.raises(tokenmill.Error, match="in `data`"):
            tokenmill.merge("out.jsonl", out="out.jsonl")


def test_a_shard_that_has_no_fingerprint_hides_no_difference_between_the_others(pairs):
    for shard, source in [("1/3", pairs), ("2/3", pairs), ("3/3", pairs[::-1])]:
        tokenmill.convert(source, shard=shard, out="out.jsonl")
    meta = Path("out-00001-of-00003.jsonl.meta.json")
    as_first_released, count = re.subn(r',\s*"rows_in_memory": \d+', "", meta.read_text())
    meta.write_text(as_first_released)
    assert count == 1
    with pytest.raises(tokenmill.Error, match="in `data`"):
        tokenmill.merge("out.jsonl", out="out.jsonl")


def test_shards_of_one_table_merge_however_it_is_cut_into_batches():
    table = pa.Table.from_pylist(documents(300))
    for shard, size in [("1/2", 7), ("2/2", 100)]:
        tokenmill.convert(pa.Table.from_batches(table.to_batches(size)), shard=shard, out="out.parquet")
    assert tokenmill.merge("out.parquet", out="out.parquet").table["text"].to_pylist() == table["text"].to_pylist()


def test_a_replaced_folder_keeps_the_users_files_and_none_of_the_old_rows():
    datasets.Dataset.from_list(documents(4)).save_to_disk("saved", num_shards=2)
    Path("saved/notes").mkdir()
    Path("saved/notes/todo.md").write_text("mine")
    Path("saved/mine.arrow").touch()
    tokenmill.convert([{"text": "new"}], out="saved", overwrite=True)
    assert Path("saved/notes/todo.md").read_text() == "mine"
    assert {path.name for path in Path("saved").glob("*.arrow")} == {"data-00000-of-00001.arrow", "mine.arrow"}
    assert list(datasets.load_from_disk("saved")["text"]) == ["new"]


def test_a_link_at_the_results_name_is_replaced():
    tokenmill.convert([{"text": "old"}], out="target")
    Path("target/todo.md").write_text("mine")
    for link, target in [("link", "target"), ("dangling", "nowhere")]:
        Path(link).symlink_to(target)
        tokenmill.convert([{"text": "new"}], out=link, overwrite=True)
        assert list(datasets.load_from_disk(link)["text"]) == ["new"]
    assert list(datasets.load_from_disk("target")["text"]) == ["old"] and Path("target/todo.md").exists()


def test_ids_are_int32_and_masks_int8(model):
    tokenmill.pack(documents(9), model, 32, out="packed")
    features = datasets.load_from_disk("packed").features
    assert [features[name].feature.dtype for name in ("input_ids", "attention_mask")] == ["int32", "int8"]


def test_megatrons_reader_gets_the_documents(model, tokenizer):
    data = documents(30)
    for index in (1, 2):
        tokenmill.tokenize(data, model, out="out.bin", shard=f"{index}/2")
    tokenmill.merge("out.bin", out="merged.bin")
    assert megatron("merged.bin") == [[*tokenizer.encode(row["text"]), tokenizer.eos_token_id] for row in data]
    with pytest.raises(tokenmill.Error, match="holds no labels"):
        tokenmill.tokenize([chat("a", "b")], model, out="chat.bin")


def test_merge_refuses_by_name(model):
    for index, limit in [(1, 90), (3, 90), (2, 80)]:
        tokenmill.tokenize(PAIRS, model, out="out.parquet", shard=f"{index}/3", max_length=limit)
    first, second, third = sorted(Path().glob("out-*.parquet"))
    for shards, message in [
        ([first, third], "missing: `00002-of-00003`"),
        ([first, first, third], "00001-of-00003 is given twice"),
        ([first, second, third], "00002-of-00003.parquet: it differs .* in `max-length`"),
    ]:
        with pytest.raises(tokenmill.Error, match=message):
            tokenmill.merge(shards, out="out.parquet")
    assert not list(Path().glob("out.parquet*"))


def test_shards_that_were_cut_from_other_selections_do_not_merge():
    data = [{"text": "x" * 1000, "ok": 1} for _ in range(40_000)]
    tokenmill.convert(write_rows("rows.jsonl", data), where={"ok": 1}, shard="1/2", out="out.parquet")
    # The file keeps its size, and these rows lie between the samples of its fingerprint.
    data[100]["ok"] = data[101]["ok"] = 0
    tokenmill.convert(write_rows("rows.jsonl", data), where={"ok": 1}, shard="2/2", out="out.parquet")
    with pytest.raises(tokenmill.Error, match="it differs .* in `data`"):
        tokenmill.merge("out.parquet", out="out.parquet")


@pytest.mark.parametrize("text", ["a", "a\nb"])
def test_csv_shards_merge_where_a_columns_name_has_a_line_break(text):
    data = [{"text": text, "Rating\n(1-5)": number} for number in range(4)]
    for shard in ("1/2", "2/2"):
        tokenmill.convert(data, keep="all", shard=shard, out="out.csv")
    tokenmill.merge("out.csv", out="out.csv")
    tokenmill.convert(data, keep="all", out="whole.csv")
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


@pytest.mark.parametrize(("own", "other"), [(".safetensors", ".parquet"), (".parquet", ".safetensors")])
def test_packed_shards_merge_into_another_format_as_its_own_shards_do(model, pairs, own, other):
    for suffix in (own, other):
        for shard in ("1/2", "2/2"):
            tokenmill.pack(pairs, model, 300, shard=shard, out=f"out{suffix}")
    tokenmill.merge(f"out{own}", out=f"merged{other}")
    tokenmill.merge(f"out{other}", out=f"expected{other}")
    assert READERS[other](f"merged{other}") == READERS[other](f"expected{other}")


def test_an_input_folder_of_links_is_not_replaced(cli):
    datasets.Dataset.from_list([{"text": "a"}]).save_to_disk("saved")
    [shard] = Path("saved").glob("*.arrow")
    shard.symlink_to(shard.rename("store.arrow").absolute())
    assert "an input is never replaced" in cli("convert", "saved", "--out", "saved", "--overwrite", code=2).stderr


def test_a_name_that_cannot_be_written_is_refused_before_any_work(cli):
    source = write_rows("a.jsonl", [{"text": "a"}])
    latin1 = os.fsdecode(b"caf\xe9")
    Path(latin1).write_text("0")
    for flags in (["--out", f"{latin1}.jsonl"], ["--indices", latin1, "--out", "out.jsonl"]):
        assert "UTF-8" in cli("convert", source, *flags, code=2).stderr
    old = Path("a" * 240 + ".jsonl")
    old.write_text("old")
    assert "too long" in cli("convert", source, "--out", old, "--overwrite", code=1).stderr
    assert old.read_text() == "old" and not list(Path().glob("*.partial"))


def test_list_views_and_runs_are_written_as_their_values():
    columns = {
        "view": pa.array([[2, 3], None], pa.list_view(pa.int32())),
        "large": pa.array([[], ["a"]], pa.large_list_view(pa.string())),
        "runs": pa.RunEndEncodedArray.from_arrays([1, 2], [5, None]),
    }
    tokenmill.convert(pa.table({"text": ["a", "b"], **columns}), keep=list(columns), out="out.jsonl")
    for name, column in columns.items():
        assert [row.get(name) for row in read_rows("out.jsonl")] == column.to_pylist()


def test_a_spreadsheet_runs_no_text_and_kept_names_do_not_clash():
    tokenmill.convert([{"text": "=SUM(A1)", "row": "@x", "-n": -1.5}], keep="all", out="out.csv")
    assert Path("out.csv").read_text().splitlines() == [
        "row,text,source_text,source_row,'-n",
        "0,'=SUM(A1),'=SUM(A1),'@x,-1.5",
    ]


def test_the_account_beside_a_result(model, cli):
    done = cli("similarity", PAIRS, "--model", model, "--max-length", 40, "--out", "out.parquet", "--json")
    summary, meta = json.loads(done.stdout), json.loads(Path("out.parquet.meta.json").read_text())
    with open("out.parquet.dropped.csv", newline="") as file:
        dropped = [int(row["row"]) for row in csv.DictReader(file)]
    table = pq.read_table("out.parquet")
    assert sorted(dropped + table["row"].to_pylist()) == list(range(20)) and summary["rows_dropped"] == len(dropped) > 0
    assert (meta["format_version"], meta["settings"]["dtype"], meta["input"]["data"]) == (1, "f32", [str(PAIRS)])
    quartiles = torch.tensor(table["ches"].to_pylist(), dtype=torch.float64).quantile(
        torch.tensor([0.25, 0.5, 0.75]).double()
    )
    assert [summary["statistics"]["ches"][name] for name in ("q25", "median", "q75")] == pytest.approx(
        quartiles.tolist()
    )


def test_what_is_replaced_and_what_never_is(cli):
    source = write_rows("a.jsonl", [{"text": "a"}])
    Path("mine").mkdir()
    Path("mine/thesis.tex").write_text("")
    Path("link.jsonl").symlink_to(source)
    cli("convert", source, "--out", "saved")
    assert "--overwrite" in cli("convert", source, "--out", "saved", code=2).stderr
    cli("convert", source, "--out", "saved/", "--overwrite")
    for data, out in [
        (source, source),
        (source, "link.jsonl"),
        ("saved", "saved"),
        (source, "mine"),
        (source, "a.xlsx"),
    ]:
        cli("convert", data, "--out", out, "--overwrite", code=2)
    assert (
        read_rows(source) == [{"text": "a"}] and Path("mine/thesis.tex").exists() and not list(Path().glob("*.partial"))
    )
    assert "--out" in cli("convert", source, code=2).stderr


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_merge_refuses_a_shard_that_was_cut_short(suffix):
    for shard in ("1/2", "2/2"):
        tokenmill.convert([{"text": 'a\n"b"'}] * 6, out=f"out{suffix}", shard=shard)
    assert tokenmill.merge(f"out{suffix}", out=f"whole{suffix}").summary["rows_written"] == 6
    first = Path(f"out-00001-of-00002{suffix}")
    first.write_bytes(first.read_bytes()[:-4])
    with pytest.raises(tokenmill.Error, match="it has 2 rows, and was written with 3"):
        tokenmill.merge(f"out{suffix}", out=f"short{suffix}")


def test_a_file_that_the_index_would_replace_is_kept(model):
    Path("out.idx").write_text("0")
    for options in ({}, {"indices": "out.idx", "overwrite": True}):
        with pytest.raises(tokenmill.UsageError, match="out.idx"):
            tokenmill.tokenize(documents(2), model, out="out.bin", **options)
    assert Path("out.idx").read_text() == "0"


def test_datasets_reads_tools_that_differ_from_row_to_row():
    data = [chat("a", "b") | {"tools": [{"name": "f", "parameters": {key: {"type": "string"}}}]} for key in "xy"]
    tokenmill.convert(data, out="saved")
    tokenmill.convert(data, out="saved.parquet")
    for dataset in (
        datasets.load_from_disk("saved"),
        datasets.Dataset.from_parquet("saved.parquet", cache_dir="cache"),
    ):
        assert list(dataset.remove_columns("row")) == data


def test_a_parquet_files_bytes_depend_neither_on_checkpoints_nor_on_threads(model, cli):
    source = write_rows("a.jsonl", [{"text": f"{index} is a number. " * 40} for index in range(20000)])
    for name, interval, threads in [("often", "1", 2), ("never", "1000000", 4), ("alone", "1000000", 1)]:
        flags = ["--model", model, "--threads", threads, "--out", f"{name}.parquet"]
        cli("tokenize", source, *flags, env={"TOKENMILL_CHECKPOINT_MS": interval})
    assert (
        Path("often.parquet").read_bytes() == Path("never.parquet").read_bytes() == Path("alone.parquet").read_bytes()
    )
    assert pq.read_metadata("often.parquet").num_row_groups > 2
    assert pq.read_table("never.parquet", columns=["row"])["row"].to_pylist() == list(range(20000))


def test_the_row_that_does_not_fit_a_tensor_is_named(small, model):
    data = [{"prompt": "q", "responses": ["a", "b", "c"][: 2 + (index == 7)]} for index in range(9)]
    with pytest.raises(tokenmill.Error, match="row 7 has 3 responses and row 0 has 2"):
        tokenmill.score(data, small(labels=1), out="out.safetensors")
    with pytest.raises(tokenmill.Error, match="row 7 has 3 responses"):
        tokenmill.tokenize(data, model, max_length=64, pad=True, out="out.pt")
    with pytest.raises(tokenmill.Error, match="`input_ids` has another shape in row 2"):
        tokenmill.tokenize([{"text": "a"}, {"text": "b"}, {"text": "a b c"}], model, out="out.pt")


@pytest.mark.parametrize("kind", [pa.list_(pa.int32()), pa.large_list(pa.int64()), pa.list_(pa.uint16(), 4)])
def test_kept_ids_of_any_type_lose_their_padding_on_either_side_in_a_bin_file(kind):
    ids = pa.array([[0, 0, 5, 6], [1, 2, 3, 0]], kind)
    table = pa.table({"text": ["a", "b"], "input_ids": ids, "attention_mask": [[0, 0, 1, 1], [1, 1, 1, 0]]})
    tokenmill.dedup(table, keep="input_ids,attention_mask", out="out.bin")
    assert megatron("out.bin") == [[5, 6], [1, 2, 3]]


def test_a_kept_mask_may_be_of_switches_in_a_bin_file():
    data = [{"text": "a", "input_ids": [5, 6, 0], "attention_mask": [True, True, False]}]
    tokenmill.dedup(data, keep="input_ids,attention_mask", out="out.bin")
    assert megatron("out.bin") == [[5, 6]]


@pytest.mark.parametrize(
    ("columns", "out", "cause"),
    [
        ({"input_ids": "1 2"}, "out.bin", "lists of whole numbers"),
        ({"input_ids": [True, False]}, "out.bin", "lists of whole numbers"),
        ({"input_ids": [1, None]}, "out.bin", "it has a null"),
        ({"input_ids": [2**40]}, "out.bin", "does not fit"),
        ({"input_ids": [1, -100]}, "out.bin", "-100 is not a token id"),
        ({"input_ids": [1, 2, 3], "labels": [1, 2, -100]}, "out.bin", "masked tokens"),
        ({"input_ids": [1, 2, 3], "labels": [-100, -100, 3], "seq_lengths": [3, 0, 0]}, "out.bin", "masked tokens"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "out.bin", "as long as"),
        ({"__metadata__": 1}, "out.safetensors", "keeps the name"),
    ],
)
def test_kept_columns_that_a_format_cannot_hold_are_refused(columns, out, cause):
    with pytest.raises(tokenmill.Error, match=cause):
        tokenmill.dedup([{"text": "t"} | columns], keep=list(columns), out=out)
