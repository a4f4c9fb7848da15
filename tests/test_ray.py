"""The jobs on a local Ray cluster."""

import os
import pickle
import signal
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
import ray
from checkpoints import random_pairs
from helpers import chat, rows
from ray.data.extensions import ArrowPythonObjectType

import tokenmill
import tokenmill.ray
from tokenmill._pickled import unpickled
from tokenmill.ray import Workers


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    # Without this file, Ray asks the clouds' metadata services where it runs, even with its statistics turned off.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with mock.patch.dict(os.environ, HOME=str(home), RAY_USAGE_STATS_ENABLED="0"):
        ray.init(
            num_cpus=4,
            object_store_memory=200_000_000,
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
        )
    ray.data.DataContext.get_current().enable_progress_bars = False
    yield
    ray.shutdown()


def dying(monkeypatch, when):
    """Makes an actor kill itself before a batch, if `when` says so."""

    class Dying(tokenmill.ray._Job):
        def __call__(self, batch):
            if when(batch["row"].to_pylist()):
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    monkeypatch.setattr(tokenmill.ray, "_Job", Dying)


def test_scores_equal_one_process_to_the_bit_though_a_worker_dies(model, monkeypatch):
    data, mark = random_pairs(64, 40, 40), Path("killed").absolute()
    data[5]["chosen"][0]["content"] = ""
    dying(monkeypatch, lambda ids: 32 in ids and not mark.exists() and not mark.touch())
    stage = tokenmill.ray.similarity(ray.data.from_items(data, override_num_blocks=8), model, Workers(2, batch_size=8))
    found = sorted(stage.take_all(), key=lambda row: row["row"])
    assert (
        mark.exists()
        and [row.pop("dropped") for row in found] == [None] * 5 + ["a response of no tokens"] + [None] * 58
    )
    assert found[:5] + found[6:] == rows(tokenmill.similarity(data, model))


def test_a_row_that_always_kills_its_worker_fails_the_job(model, pairs, monkeypatch):
    attempts = Path("attempts").absolute()
    dying(monkeypatch, lambda _: attempts.open("ab", buffering=0).write(b"."))
    with pytest.raises(ray.exceptions.RayError):
        tokenmill.ray.tokenize(
            ray.data.from_items(pairs, override_num_blocks=1), model, Workers(1, retries=1)
        ).take_all()
    assert len(attempts.read_bytes()) == 2


def test_pack_takes_the_tokenized_rows(model, pairs):
    data = [
        chat(pair["prompt"], pair["chosen"]) | {"row": 100 + index, "topic": pair["topic"]}
        for index, pair in enumerate(pairs)
    ]
    data[3]["messages"].pop()
    stage = tokenmill.ray.tokenize(ray.data.from_items(data), model, Workers(1), keep="topic").sort("row").materialize()
    assert [(row["row"], row["topic"]) for row in stage.take_all()] == [(row["row"], row["topic"]) for row in data]
    stage.repartition(1).write_parquet(Path("tokens").absolute().as_posix())
    packed = tokenmill.pack("tokens", model, 256)
    assert rows(packed) == rows(tokenmill.pack(data, model, 256)) and [row.row for row in packed.dropped] == [3]


def test_every_batch_is_read_in_the_layout_of_the_first_rows(model):
    data = [{"instruction": f"Say {row}.", "output": "Yes.", "text": f"Say {row}. Yes."} for row in range(100)]
    later = [{"instruction": "Say no.", "output": None, "text": "Say no."}] * 2
    blocks = [pa.Table.from_pylist([row | {"Topic": "a"} for row in data]), pa.Table.from_pylist(later)]
    stage = tokenmill.ray.tokenize(ray.data.from_arrow(blocks), model, Workers(1, batch_size=2), keep="topic")
    found = sorted(stage.take_all(), key=lambda row: row["row"])
    assert [row["labels"] for row in found[:100]] == tokenmill.tokenize(data, model).table["labels"].to_pylist()
    assert [(row["labels"], row["dropped"][:9], row["Topic"]) for row in found[100:]] == [(None, "malformed", None)] * 2


def test_chats_that_have_been_through_numpy_batches(model, pairs):
    data = [chat(pair["prompt"], pair["chosen"]) for pair in pairs]
    mapped = ray.data.from_items(data).map_batches(lambda batch: batch, batch_size=4)
    found = tokenmill.ray.tokenize(mapped, model, Workers(1)).take_all()
    expected = tokenmill.tokenize(data, model).table["input_ids"].to_pylist()
    assert sorted(list(row["input_ids"]) for row in found) == sorted(expected)


def test_a_pickled_column_runs_no_code():
    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("ran").absolute(),)

    def column(value):
        return pa.ExtensionArray.from_storage(
            ArrowPythonObjectType(), pa.array([pickle.dumps(value)], pa.large_binary())
        )

    table = unpickled(pa.table({"plain": column([{"a": 1}]), "code": column(Touch())}))
    assert table["plain"].to_pylist() == [[{"a": 1}]] and not Path("ran").exists()
