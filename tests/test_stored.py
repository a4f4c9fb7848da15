"""What each format version wrote still opens. `stored/N` is never written again."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from binary import read_rows
from checkpoints import PAIRS

import tokenmill


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("stored/*")), ids=lambda path: path.name)
def stored(request, in_own_folder):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def test_shards_merge_and_are_selected_from_and_reported_on(pairs):
    merged = tokenmill.merge("scores.jsonl", out="scores.jsonl")
    assert merged.summary["rows_read"] == 20 == len(read_rows("scores.jsonl")) + len(merged.dropped)
    lowest = min(read_rows("scores.jsonl"), key=lambda row: row["ches"])["row"]
    assert tokenmill.select(PAIRS, merged, by="ches", lowest=1).table.to_pylist() == [{"row": lowest, **pairs[lowest]}]
    assert "most similar" in tokenmill.report(merged, data=PAIRS).path.read_text()


def test_unfinished_work_is_resumed():
    Path("rows.txt").write_text("".join(f"{number % 7}\n" for number in range(100_000)))
    assert "resumed after" in str(tokenmill.convert("rows.txt", out="rows.parquet"))
    assert pq.read_table("rows.parquet")["text"].to_pylist() == Path("rows.txt").read_text().split()
