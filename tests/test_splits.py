"""Which files of a folder make up a split, against `datasets`."""

from pathlib import Path

import datasets
import pandas as pd
import pytest
from binary import write_rows

import tokenmill

SHARD = "data/train-00000-of-00001.jsonl"


def folder_of(names, configs=None):
    """Each file has one row, which is its name."""
    for name in names:
        Path("repo", name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(f"repo/{name}", [{"text": name}])
    if configs:
        Path("repo/README.md").write_text(f"---\nconfigs: [{configs}]\n---\n")
    return "./repo"


def ours(folder, **options):
    return tokenmill.convert(folder, **options).table["text"].to_pylist()


def theirs(folder, **options):
    return list(datasets.load_dataset(folder, cache_dir="cache", split="train", **options)["text"])


@pytest.mark.parametrize(
    "names", [["train.parquet", "train.jsonl"], ["a.jsonl", "b.json", "c.parquet", "d.jsonl"], ["a.csv", "b.json"]]
)
def test_a_folder_gives_the_files_that_datasets_takes(names):
    Path("data").mkdir()
    for name in names:
        table = datasets.Dataset.from_dict({"text": [name]})
        {"parquet": table.to_parquet, "csv": table.to_csv}.get(name.split(".")[1], table.to_json)(f"data/{name}")
    result = tokenmill.convert("data")
    assert result.table["text"].to_pylist() == list(datasets.load_dataset("./data", cache_dir="cache")["train"]["text"])
    assert "as `datasets` does" in result.summary["notes"][0]


@pytest.mark.parametrize(
    ("names", "configs"),
    [
        ([SHARD, f"v2/{SHARD}"], None),
        (["train.jsonl", f"old/{SHARD}"], None),
        ([f"v1/{SHARD}", f"v2/{SHARD}"], None),
        (["train_sets/train.jsonl", "train_sets/test.jsonl"], "{config_name: default, data_dir: train_sets}"),
        (["eval/a.jsonl", "eval/b.jsonl"], "{config_name: default, data_dir: ./eval}"),
        (["train.jsonl", "extra_train.jsonl", "a.training.jsonl", "training.jsonl", "z/train_2.jsonl"], None),
        (["en/train/a.jsonl", "de/train-x/a.jsonl", "a_train/a.jsonl", "a_train_b/a.jsonl", "training/a.jsonl"], None),
        (["a.jsonl", "__b.jsonl", "__MACOSX/c.jsonl", ".d.jsonl"], None),
        (["a.jsonl"], "{config_name: default, data_dir: .}"),
        (["__x/a.jsonl", "__x/__y/b.jsonl", "c.jsonl"], "{config_name: default, data_files: ['__x/**', 'c*']}"),
        (["a.jsonl", "b.jsonl"], "{config_name: x, data_files: a.jsonl}, {config_name: x, data_files: b.jsonl}"),
    ],
)
def test_the_train_split_is_that_of_datasets(names, configs):
    folder = folder_of(names, configs)
    assert ours(folder, split="train") == theirs(folder)


def test_a_glob_that_ends_in_two_stars_takes_every_file_below():
    folder_of(["a.jsonl", "en/b.jsonl", "en/web/c.jsonl"])
    assert ours("repo/**") == theirs("json", data_files="repo/**")


@pytest.mark.parametrize("other", ["en-US", "en.clean", "en_web", "de"])
def test_a_glob_says_where_datasets_has_another_order(other):
    folder_of(["en/a.jsonl", f"{other}/a.jsonl"])
    is_noted = "`row` is not its index" in str(tokenmill.convert("repo/*/*.jsonl"))
    assert is_noted == (ours("repo/*/*.jsonl") != theirs("json", data_files="repo/*/*.jsonl"))


def test_another_programs_state_does_not_make_a_saved_dataset():
    folder = folder_of(["a.jsonl"])
    Path(folder, "state.json").write_text('{"cursor": 5}')
    assert ours(folder) == ["a.jsonl"]


def test_without_a_card_a_config_is_a_folder_or_a_file():
    folder = folder_of(["harmless/train.jsonl", "harmless/test.jsonl", "harmless.2/train.jsonl"])
    assert ours(folder, config="harmless") == theirs(folder, data_dir="harmless")
    assert ours(folder, config="harmless/test.jsonl") == theirs(folder, data_files="harmless/test.jsonl")
    with pytest.raises(tokenmill.Error, match="no file or folder `harm`"):
        ours(folder, config="harm")


@pytest.mark.parametrize(
    ("names", "configs", "notes"),
    [
        (["train.jsonl.zip", "test.jsonl"], None, ["the split `test`", "hold rows: `train.jsonl.zip`"]),
        (["d/0.jsonl", "d/1.jsonl.xz"], "{config_name: default, data_files: d/*}", ["`d/1.jsonl.xz`"]),
        (["part1.jsonl", "sample_test.jsonl"], None, ["were not read: `part1.jsonl`"]),
        ([SHARD, "data/more.jsonl"], "{config_name: default, data_files: data/train-*}", ["read: `data/more.jsonl`"]),
        (["d/city.json", "d/state.json"], None, ["`d/state.json` for a program's state"]),
        (["a.jsonl"], "{config_name: default, data_files: a.jsonl, field: rows}", ["`field` did not apply"]),
    ],
)
def test_what_is_left_out_is_named(names, configs, notes):
    summary = str(tokenmill.convert(folder_of(names, configs)))
    assert all(note in summary for note in notes)


def test_what_a_card_leaves_out_on_purpose_is_no_news():
    folder = folder_of([SHARD, "images.zip"], "{config_name: default, data_files: data/train-*, encoding: utf-8}")
    assert tokenmill.convert(folder).summary["notes"] == []


def test_a_folder_of_archives_is_refused_by_name():
    with pytest.raises(tokenmill.Error, match=r"no data files.*`train\.zip`"):
        ours(folder_of(["train.zip"]))


@pytest.mark.parametrize("links", [{"latest": "v2"}, {"here": ".", "there": "."}])
def test_a_folder_that_links_lead_to_is_read_once(links):
    folder = folder_of(["v2/a.jsonl"])
    for name, target in links.items():
        Path(folder, name).symlink_to(target)
    assert ours(folder) == theirs(folder) == ["v2/a.jsonl"]


def test_a_cards_merge_keys_and_its_separate_settings_apply():
    folder = folder_of(
        ["en.jsonl", "fr.jsonl"], "&en {config_name: en, data_files: en.jsonl}, {<<: *en, config_name: also}"
    )
    assert ours(folder, config="also") == theirs(folder, name="also") == ["en.jsonl"]
    Path(folder, ".huggingface.yaml").write_text("configs: [{config_name: other, data_files: fr.jsonl}]")
    assert ours(folder) == theirs(folder) == ["fr.jsonl"]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_files_that_end_in_gzip_are_read(suffix):
    Path("data").mkdir()
    for name, compression in [(f"a.{suffix}", None), (f"b.{suffix}.gzip", "gzip")]:
        frame = pd.DataFrame({"text": [name]})
        if suffix == "parquet":
            frame.to_parquet(f"data/{name}", compression=compression)
        else:
            frame.to_json(f"data/{name}", orient="records", lines=True, compression=compression)
    assert ours("./data") == theirs("./data") and len(ours("./data")) == 2


def test_a_saved_dataset_says_that_it_was_taken_for_the_split():
    datasets.Dataset.from_dict({"text": ["a"]}).save_to_disk("saved")
    assert "all of it was taken for `test`" in str(tokenmill.convert("saved", split="test"))


def test_a_glob_names_what_a_folder_would():
    folder_of(["d/city.json", "d/state.json", "d/_temporary/0.json"])
    summary = str(tokenmill.convert("repo/**/*.json"))
    assert "`repo/d/state.json`" in summary and "`repo/d/_temporary/0.json`" in summary


@pytest.mark.parametrize(
    ("data_files", "cause"),
    [
        ("'b*'", "none of its data files matches the split `train`"),
        ("[{split: train, path: a.jsonl}, {split: train, path: c.jsonl}]", "lists the split `train` twice"),
    ],
)
def test_a_card_that_would_lose_files_is_refused(data_files, cause):
    with pytest.raises(tokenmill.Error, match=cause):
        ours(folder_of(["a.jsonl", "c.jsonl"], f"{{config_name: default, data_files: {data_files}}}"))
