"""The real binary is killed, starved of disk and given damaged state, and must end with the unbroken run's result."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import datasets
import pytest
from binary import BINARY, write_rows
from checkpoints import random_pairs
from test_output import READERS, megatron
from test_pack import documents

EAGER = {"TOKENMILL_CHECKPOINT_MS": "0"}
JOBS = {
    "embed": (["embed"], ".safetensors"),
    "similarity": (["similarity", "--max-length", 150], ".parquet"),
    "wrapped": (["pack", "--seq-len", 512], ""),
    "bfd": (["pack", "--seq-len", 512, "--strategy", "bfd"], ".bin"),
    "convert": (["convert"], ".jsonl"),
    "select": (["select", "--if", "row % 3"], ".jsonl"),
    "dedup": (["dedup", "--near", 0.5], ".parquet"),
    "mix": (["mix", "--rows", 9000], ".jsonl"),
}


class Job:
    def __init__(self, name, model):
        words, self.suffix = JOBS[name]
        self.data = random_pairs(150, 90, 60) if name in ("embed", "similarity") else documents(12000)
        self.out, self.work = Path(f"out{self.suffix}"), Path(f"out{self.suffix}.partial")
        self.words = [*words, write_rows("data.jsonl", self.data), "--out", self.out, "--overwrite"]
        self.words += [] if name in ("convert", "select", "dedup", "mix") else ["--model", model]

    def start(self):
        return subprocess.Popen(
            [BINARY, *map(str, self.words)], env=os.environ | EAGER, stderr=subprocess.PIPE, text=True
        )

    def stop_midway(self, sent):
        """Starts again if the job ends before the signal lands."""
        for _ in range(20):
            process = self.start()
            while process.poll() is None and not (self.work / "checkpoint").exists():
                time.sleep(0.0005)
            process.send_signal(sent)
            process.wait()
            if (self.work / "checkpoint").exists() and not self.out.exists():
                return process
            self.take()
        raise AssertionError("the job always ended first")

    def take(self):
        """The result and its account, which are then removed."""
        values = megatron(self.out) if self.suffix == ".bin" else READERS[self.suffix](str(self.out))
        summary = json.loads(Path(f"{self.out}.meta.json").read_text())["summary"]
        account = [summary[name] for name in ("rows_read", "counts", "statistics", "dropped")]
        taken = values, account, Path(f"{self.out}.dropped.csv").read_text()
        subprocess.run(["rm", "-r", *Path().glob("out*")], check=True)
        return taken


@pytest.mark.parametrize("name", JOBS)
def test_kills_at_random_points(model, cli, name):
    job, generator, start = Job(name, model), random.Random(name), time.perf_counter()
    cli(*job.words, env=EAGER)
    seconds, expected, kills = time.perf_counter() - start, job.take(), 0
    while kills < 12:
        process = job.start()
        time.sleep(generator.uniform(0, seconds))
        process.kill()
        kills += process.wait() == -signal.SIGKILL
        assert process.returncode in (0, -signal.SIGKILL), process.stderr.read()
        if job.out.exists():
            assert job.take() == expected
    cli(*job.words)
    assert not job.work.exists() and job.take() == expected


@pytest.mark.parametrize("name", ["embed", "bfd"])
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_cleanly_and_the_same_command_carries_on(model, cli, name, sent):
    job = Job(name, model)
    cli(*job.words)
    expected, process = job.take(), job.stop_midway(sent)
    assert process.returncode == 1 and "carries on" in process.stderr.read()
    assert "resumed after" in cli(*job.words).stderr and job.take() == expected


def disk_that_fills_at(limit):
    def set_limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    return set_limit


@pytest.mark.parametrize("name", ["embed", "wrapped"])
def test_a_full_disk_loses_no_work(model, cli, name):
    job, fill_at = Job(name, model), disk_that_fills_at(50_000 if name == "embed" else 4_000_000)
    cli(*job.words)
    expected = job.take()
    assert "File too large" in cli(*job.words, code=1, env=EAGER, preexec_fn=fill_at).stderr and not job.out.exists()
    assert "resumed after" in cli(*job.words).stderr and job.take() == expected


@pytest.mark.parametrize("name", ["embed", "bfd"])
@pytest.mark.parametrize("damage", ["flip state", "empty state", "flip file", "remove file"])
def test_damaged_work_is_done_again(model, cli, name, damage):
    job = Job(name, model)
    cli(*job.words)
    expected = job.take()
    job.stop_midway(signal.SIGTERM)
    largest = max((job.work / "files").iterdir(), key=lambda path: path.stat().st_size)
    path = job.work / "checkpoint" if "state" in damage else largest
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink() if "remove" in damage else path.write_bytes(content if "flip" in damage else b"")
    assert "damaged" in cli(*job.words).stderr and job.take() == expected


def test_a_change_is_noticed_and_never_mixed_in(small, cli):
    job = Job("embed", small())
    job.stop_midway(signal.SIGTERM)
    job.words.remove("--overwrite")
    assert "`max-length`" in cli(*job.words, "--max-length", 999, code=1).stderr
    assert "`model`" in cli(*job.words[:-1], small("qwen2"), code=1).stderr
    write_rows("data.jsonl", job.data[::-1])
    assert "`data`" in cli(*job.words, code=1).stderr
    assert "resumed" not in cli(*job.words, "--overwrite").stderr
    restarted = job.take()
    cli(*job.words)
    assert job.take() == restarted


@pytest.mark.parametrize("later_side", ["right", "left"])
def test_huginns_rows_are_all_padded_on_one_side(model, cli, later_side):
    datasets.Dataset.from_dict({"q": ["Why?"] * 5000, "a": ["So."] * 5000}).save_to_disk("chats")
    config = Path(shutil.copytree(model, "tiny"), "tokenizer_config.json")
    words = ["compat", "huginn", "--tokenizer_name", "tiny", "--dataset_location", "chats", "--save_path", "out"]
    words += ["--q_col", "q", "--a_col", "a", "--max_length", 511, "--batch_size", 100]
    words += ["--pack", False, "--wrapped_packing", False]
    cli(*words, code=1, env=EAGER, preexec_fn=disk_that_fills_at(500_000))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"padding_side": later_side}))
    assert ("resumed after" in cli(*words).stderr) == (later_side == "right")
    [folder] = Path("out").glob("*/tiny/del/dataset")
    assert {mask[0] for mask in datasets.load_from_disk(folder)["attention_mask"]} == {int(later_side == "right")}


def test_a_later_row_that_changes_a_columns_type_is_noticed(cli):
    """The file is too large to be hashed whole, and keeps its size."""
    job = Job("convert", None)
    write_rows("data.jsonl", [{"text": "a" * 1000, "number": 100}] * 40_000)
    job.words += ["--keep", "number"]
    job.words[job.words.index(job.out)] = job.out = Path("out.parquet")
    job.work, job.suffix = Path("out.parquet.partial"), ".parquet"
    job.stop_midway(signal.SIGTERM)
    job.words.remove("--overwrite")
    content = Path("data.jsonl").read_text()
    unsampled = content.index("100", len(content) - 50_000)
    Path("data.jsonl").write_text(content[:unsampled] + "0.5" + content[unsampled + 3 :])
    assert "`data`" in cli(*job.words, code=1).stderr


def test_a_second_run_on_one_output_is_refused(model, cli):
    first = subprocess.Popen([BINARY, "convert", "-", "--out", "out.jsonl"], stdin=subprocess.PIPE)
    # It reads only once it holds the lock, and a pipe holds less than this.
    first.stdin.write(b'{"text": "first"}\n' * 20000)
    first.stdin.flush()
    assert "another run" in cli("convert", write_rows("b.jsonl", [{"text": "b"}]), "--out", "out.jsonl", code=1).stderr
    first.communicate()
    assert first.returncode == 0 and len(READERS[".jsonl"]("out.jsonl")) == 20000


def test_what_comes_to_lie_at_the_results_name_meanwhile_is_kept(cli):
    process = subprocess.Popen([BINARY, "convert", "-", "--out", "out"], stdin=subprocess.PIPE, env=os.environ | EAGER)
    process.stdin.write(b'{"text": "first"}\n' * 2_000_000)
    process.stdin.close()
    while not Path("out.partial/checkpoint").exists():
        time.sleep(0.0005)
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    assert (
        process.wait() == 2 and Path("out/notes.txt").read_text() == "mine" and Path("out.partial/checkpoint").exists()
    )

    # This is where a run with `--overwrite` has put it, if it is killed among its last renames.
    Path("out").rename("out.partial/assembly/replaced")
    cli("convert", write_rows("other.jsonl", [{"text": "other"}]), "--out", "out", "--overwrite")
    assert Path("out/notes.txt").read_text() == "mine" and datasets.load_from_disk("out")["text"] == ["other"]


def test_a_result_that_had_just_appeared_and_was_removed_is_made_again(cli):
    source = write_rows("rows.jsonl", [{"text": "first"}] * 500_000)
    process = subprocess.Popen([BINARY, "convert", source, "--out", "out.jsonl"], env=os.environ | EAGER)
    while not Path("out.jsonl.partial/checkpoint").exists():
        time.sleep(0.0005)
    # This stops it as it begins to publish. Its staged files then go, as they would by its renames.
    Path("out.jsonl").mkdir()
    Path("out.jsonl/notes.txt").touch()
    assert process.wait() == 2
    shutil.rmtree("out.jsonl")
    shutil.rmtree("out.jsonl.partial/files")
    cli("convert", source, "--out", "out.jsonl")
    assert len(READERS[".jsonl"]("out.jsonl")) == 500_000


def test_a_job_that_cannot_stop_yet_says_how_to_end_it():
    words = [BINARY, "convert", "-", "--out", "out.jsonl"]
    process = subprocess.Popen(words, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    # It reads only once it handles signals, and a pipe holds less than this.
    process.stdin.write('{"text": "first"}\n' * 20000)
    process.stdin.flush()
    process.send_signal(signal.SIGINT)
    assert "Ctrl-C again" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait() == 1 and not Path("out.jsonl").exists()
