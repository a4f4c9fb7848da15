"""Models and datasets by their Hub ids."""

import fcntl
import hashlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import checkpoints
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from binary import BINARY, read_rows
from checkpoints import PAIRS
from fake_hub import TOKEN, files_of, serve

CARD = b"""---
configs:
- config_name: small
  data_files:
  - {split: train, path: "small/part-*"}
  - {split: test, path: [small/held.jsonl]}
- config_name: large
  data_dir: large
---
"""


def texts(*values):
    return "".join(json.dumps({"text": value}) + "\n" for value in values).encode()


def test_configs_splits_and_paged_listings(cli):
    files = {f"small/part-{index}.jsonl": texts(f"s{index}") for index in range(5)}
    files |= {
        "README.md": CARD,
        "small/held.jsonl": texts("h"),
        "large/train.jsonl": texts("l"),
        "large/test.jsonl": texts("t"),
    }
    with serve({"datasets/me/data": files}) as hub:

        def read(*flags):
            cli("convert", "me/data", *flags, "--out", "out.jsonl", "--overwrite", env=hub.env)
            return [row["text"] for row in read_rows("out.jsonl")]

        assert read("--config", "small") == ["s0", "s1", "s2", "s3", "s4"]
        assert read("--config", "small", "--split", "test") == ["h"]
        assert read("--config", "large", "--split", "test") == ["t"]
        assert "`small`, `large`" in cli("inspect", "me/data", code=1, env=hub.env).stderr
        assert "no such" in cli("inspect", "me/data", "--revision", "v2", code=1, env=hub.env).stderr


def has_no_trees(handler):
    if is_tree := "/tree/" in handler.path:
        handler.reply(404, b"")
    return is_tree


def test_a_mirror_that_serves_no_trees_gives_models_but_no_part_of_a_dataset(cli, model):
    job = ["similarity", PAIRS, "--limit", 2]
    with serve({"me/model": files_of(model), "datasets/me/data": {"train.jsonl": texts("a")}}) as hub:
        hub.interfere = has_no_trees
        cli("modules", "me/model", env=hub.env)
        cli(*job, "--model", "me/model", "--out", "mirror.jsonl", env=hub.env)
        assert "does not list its files" in cli("inspect", "me/data", code=1, env=hub.env).stderr
    cli(*job, "--model", model, "--out", "folder.jsonl")
    assert read_rows("mirror.jsonl") == read_rows("folder.jsonl")


def test_a_mirrors_list_of_files_gives_way_to_a_tree(cli, model):
    with serve({"me/model": files_of(model)}) as hub:
        plain, hub.interfere = hub.interfere, has_no_trees
        cli("modules", "me/model", env=hub.env)
        [config] = Path().glob("**/models--me--model/snapshots/*/config.json")
        config.write_text("{")
        os.utime(config.parents[2] / "refs/main", (0, 0))
        hub.interfere = plain
        cli("modules", "me/model", env=hub.env)
    # Only a tree has the size by which the damage shows.
    assert config.read_bytes() == files_of(model)["config.json"]


def test_a_model_is_cached_where_python_finds_it_and_then_works_offline(cli, model):
    job = ["similarity", PAIRS, "--model", "me/model", "--limit", 2, "--overwrite", "--out", "out.jsonl"]
    with serve({"me/model": files_of(model)}) as hub:
        assert "HF_HUB_OFFLINE" in cli(*job, code=1, env=hub.env | {"HF_HUB_OFFLINE": "1"}).stderr
        cli("tokenize", PAIRS, "--model", "me/model", "--out", "tokens", env=hub.env)
        cli("modules", "me/model", env=hub.env)
        assert all("bytes=" in request for request in hub.requests if "GET" in request and ".safetensors" in request)
        cli(*job, env=hub.env)
    online = read_rows("out.jsonl")
    cli(*job, env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert read_rows("out.jsonl") == online
    cached = huggingface_hub.try_to_load_from_cache("me/model", "model.safetensors", cache_dir=hub.env["HF_HUB_CACHE"])
    assert Path(cached).read_bytes() == files_of(model)["model.safetensors"]
    assert "cannot be reached" in cli("modules", "me/other", code=1, env=hub.env).stderr


def sharded_model():
    model = checkpoints.small("llama", num_hidden_layers=16)
    return files_of(checkpoints.save(model, "model", max_shard_size=model.get_memory_footprint() // 6))


def shard_look_ups(hub):
    return [request for request in hub.requests if request.startswith("HEAD") and ".safetensors " in request]


def test_layers_that_load_side_by_side_ask_for_their_file_once(cli):
    job = ["similarity", PAIRS, "--limit", 2, "--weight-memory", "1GB", "--threads", 8]
    with serve({"me/model": sharded_model()}) as hub:
        plain, hub.interfere = hub.interfere, failing(400, method="HEAD", path="model-00003")
        cli(*job, "--model", "me/model", "--out", "fetched.jsonl", env=hub.env, code=1)
        assert sum("model-00003" in request for request in shard_look_ups(hub)) == 1
        hub.interfere, hub.requests[:] = plain, []
        cli(*job, "--model", "me/model", "--out", "fetched.jsonl", env=hub.env)
    assert len(shard_look_ups(hub)) == len(set(shard_look_ups(hub))) >= 4
    cli(*job, "--model", "model", "--out", "local.jsonl")
    assert read_rows("fetched.jsonl") == read_rows("local.jsonl")


@pytest.mark.parametrize("flags", [[], ["--weight-memory", "1GB"]])
def test_ctrl_c_does_not_wait_for_the_remaining_shards(flags):
    job = ["similarity", PAIRS, "--limit", "2", "--model", "me/model", "--out", "out.jsonl", *flags]
    with serve({"me/model": sharded_model()}) as hub:

        def interrupt(handler):
            if handler.command == "HEAD" and "model-00002" in handler.path:
                process.send_signal(signal.SIGINT)
                # A shard this small could arrive before the signal does.
                time.sleep(0.5)

        hub.interfere = interrupt
        process = subprocess.Popen([BINARY, *job], env=os.environ | hub.env)
        assert process.wait() == 1
    assert "model-00002" in shard_look_ups(hub)[-1]


def test_a_gated_model_needs_a_token(cli, model):
    with serve({"me/gated": files_of(model)}) as hub:
        assert "HF_TOKEN" in cli("modules", "me/gated", code=1, env=hub.env).stderr
        assert "parameters" in cli("modules", "me/gated", env=hub.env | {"HF_TOKEN": TOKEN}).stdout


DOCUMENTS = texts(*(f"document {index}" for index in range(1000)))
DATASET = {"datasets/me/data": {"train.jsonl": DOCUMENTS}}
CONVERT = ["convert", "me/data", "--out", "out.jsonl", "--overwrite"]


def cached(hub):
    path = huggingface_hub.try_to_load_from_cache(
        "me/data", "train.jsonl", hub.env["HF_HUB_CACHE"], repo_type="dataset"
    )
    return path and Path(path)


def failing(status, headers=None, times=999, method="GET", path="/resolve/"):
    left = iter(range(times))

    def interfere(handler):
        fails = handler.command == method and path in handler.path and next(left, None) is not None
        if fails:
            handler.reply(status, b"Try later", headers)
        return fails

    return interfere


@pytest.mark.parametrize("status", [401, 403, 404, 400])
def test_an_error_page_is_not_taken_for_the_file(cli, status):
    with serve(DATASET) as hub:
        hub.interfere = failing(status, times=1)
        cli(*CONVERT, code=1, env=hub.env)
        assert not cached(hub)
        cli(*CONVERT, env=hub.env)
        # The first release has left such pages in caches.
        cached(hub).write_text("Forbidden")
        cli(*CONVERT, env=hub.env)
    assert cached(hub).read_bytes() == DOCUMENTS


@pytest.mark.parametrize("header", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}])
def test_a_rate_limit_is_waited_out_unless_the_cache_can_serve(cli, header):
    with serve(DATASET) as hub:
        refuse, times = failing(429, header, times=1, path="/api/"), []
        hub.interfere = lambda handler: times.append(time.monotonic()) or refuse(handler)
        cli(*CONVERT, env=hub.env)
        assert times[1] - times[0] >= 1
        hub.interfere, hub.requests[:] = failing(429, header, path="/"), []
        assert "which may be old" in cli(*CONVERT, env=hub.env).stderr
        assert len(hub.requests) == 1 and len(read_rows("out.jsonl")) == 1000


@pytest.mark.parametrize("stalls", [False, True])
def test_a_download_carries_on_from_where_it_broke_off(cli, stalls):
    with serve(DATASET) as hub:
        ended = threading.Event()

        def write(handler, body):
            is_whole_file = body == DOCUMENTS
            handler.wfile.write(body[:5000] if is_whole_file else body)
            if is_whole_file and stalls:
                ended.wait(60)

        hub.write = write
        cli(*CONVERT, env=hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": "1"}, timeout=30)
        ended.set()
    assert hub.requests[-1].endswith(f"bytes=5000-{len(DOCUMENTS) - 1}") and cached(hub).read_bytes() == DOCUMENTS


def test_a_large_file_comes_in_pieces_and_a_later_run_finishes_it(cli):
    content = b"".join(texts(f"{index} " * 100_000) for index in range(180))
    with serve({"datasets/me/data": {"train.jsonl": content}}) as hub:
        refuse = failing(400)
        hub.interfere = lambda handler: (
            not handler.headers.get("Range", "bytes=0-").startswith("bytes=0-") and refuse(handler)
        )
        cli("inspect", "me/data", code=1, env=hub.env)
        hub.interfere, hub.requests[:] = lambda _: False, []
        cli("inspect", "me/data", "--limit", 1, env=hub.env)
    starts = sorted(int(request.split("bytes=")[1].split("-")[0]) for request in hub.requests if "bytes=" in request)
    assert starts == [16 << 20, 32 << 20, 48 << 20] and cached(hub).read_bytes() == content


def test_what_python_has_left_of_a_download_is_not_trusted(cli):
    with serve(DATASET) as hub:
        blobs = Path(hub.env["HF_HUB_CACHE"], "datasets--me--data/blobs")
        blobs.mkdir(parents=True)
        with_a_hole = DOCUMENTS[:100] + bytes(100) + DOCUMENTS[200:]
        (blobs / f"{hashlib.sha1(DOCUMENTS).hexdigest()}.incomplete").write_bytes(with_a_hole)
        cli(*CONVERT, env=hub.env)
    assert cached(hub).read_bytes() == DOCUMENTS


def test_a_dataset_that_python_has_downloaded_opens_offline(cli):
    with serve(DATASET) as hub:
        places = {"endpoint": hub.env["HF_ENDPOINT"], "cache_dir": hub.env["HF_HUB_CACHE"]}
        snapshot = huggingface_hub.snapshot_download("me/data", repo_type="dataset", token=False, **places)
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    cli(*CONVERT, env=offline)
    assert len(read_rows("out.jsonl")) == 1000
    # Older versions of huggingface_hub save no list of the files.
    shutil.rmtree(Path(snapshot).parents[1] / "trees")
    assert snapshot in cli(*CONVERT, code=1, env=offline).stderr


@pytest.mark.parametrize("moved", ["datasets/me/data", "me/model"])
def test_a_job_is_resumed_after_a_branch_has_moved_on(cli, model, moved):
    shards = {f"train-{index}.jsonl": texts(*[f"Why {index}? " * 100] * 3000) for index in range(2)}
    job = ["tokenize", "me/data", "--model", "me/model", "--threads", 1, "--out", "out.parquet"]
    with serve({"datasets/me/data": shards, "me/model": files_of(model)}) as hub:
        plain, hub.interfere = hub.interfere, failing(400, path="train-1")
        cli(*job, code=1, env=hub.env | {"TOKENMILL_CHECKPOINT_MS": "0"})
        hub.interfere = plain
        hub.repos[moved] = hub.repos[moved] | {"chat_template.jinja": b"new"}
        os.utime(Path(hub.env["HF_HUB_CACHE"], "models--me--model/refs/main"), (0, 0))
        flags = re.search("earlier command with `(.*?)`", cli(*job, code=1, env=hub.env).stderr)[1]
        assert "resumed after" in cli(*job, *flags.split(), env=hub.env).stderr
    assert pq.read_table("out.parquet")["row"].to_pylist() == list(range(6000))


def test_a_url_is_refused_with_the_way_to_name_it(cli):
    assert "`owner/name`" in cli("inspect", "hf://datasets/me/data/train.jsonl", code=1).stderr


def test_a_second_process_waits_for_the_first_and_fetches_nothing():
    with serve(DATASET) as hub:
        cache, etag = Path(hub.env["HF_HUB_CACHE"]), hashlib.sha1(DOCUMENTS).hexdigest()
        for folder in (".locks/datasets--me--data", "datasets--me--data/blobs"):
            (cache / folder).mkdir(parents=True)
        with open(cache / f".locks/datasets--me--data/{etag}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            second = subprocess.Popen([BINARY, *CONVERT], env=os.environ | hub.env)
            with pytest.raises(subprocess.TimeoutExpired):
                second.wait(1)
            (cache / f"datasets--me--data/blobs/{etag}").write_bytes(DOCUMENTS)
        assert second.wait() == 0 and not any("bytes=" in request for request in hub.requests)


def test_pages_that_go_in_a_circle_are_refused(cli):
    def link_to_itself(handler):
        if "/tree/" in handler.path:
            handler.reply(200, b"[]", {"Link": f'<http://{handler.headers["Host"]}{handler.path}>; rel="next"'})
        return "/tree/" in handler.path

    with serve(DATASET) as hub:
        hub.interfere = link_to_itself
        assert "go in a circle" in cli(*CONVERT, env=hub.env, code=1, timeout=60).stderr


def test_the_token_goes_only_to_the_hub(cli):
    with serve(DATASET) as hub, serve(DATASET) as storage:
        tokens = {hub: set(), storage: set()}

        def redirect(handler):
            tokens[hub].add(handler.headers.get("Authorization"))
            linked = {"X-Linked-Etag": '"abc"', "X-Linked-Size": len(DOCUMENTS)}
            return failing(302, {"Location": storage.env["HF_ENDPOINT"] + handler.path, **linked}, method="HEAD")(
                handler
            )

        hub.interfere, storage.interfere = (
            redirect,
            lambda handler: tokens[storage].add(handler.headers.get("Authorization")),
        )
        cli(*CONVERT, env=hub.env | {"HF_TOKEN": TOKEN})
    assert tokens == {hub: {f"Bearer {TOKEN}"}, storage: {None}} and cached(hub).resolve().name == "abc"


@pytest.mark.parametrize("path", ["/api/", "/resolve/"])
def test_a_get_that_is_redirected_to_another_port_leaves_the_token_behind(cli, path):
    with serve(DATASET) as hub, serve(DATASET) as other:
        tokens = set()
        other.history = hub.history
        other.interfere = lambda handler: tokens.add(handler.headers.get("Authorization"))

        def redirect(handler):
            return failing(307, {"Location": other.env["HF_ENDPOINT"] + handler.path}, path=path)(handler)

        hub.interfere = redirect
        cli(*CONVERT, env=hub.env | {"HF_TOKEN": TOKEN})
    assert tokens == {None} and cached(hub).read_bytes() == DOCUMENTS


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize("target", ["http://{host}{path}?moved", "//{host}{path}?moved", "{path}?moved", "?moved"])
def test_the_token_follows_a_redirect_within_the_hub(cli, model, method, target):
    def redirect(handler):
        location = target.format(host=handler.headers["Host"], path=handler.path)
        return "moved" not in handler.path and failing(307, {"Location": location}, method=method)(handler)

    with serve({"me/gated": files_of(model)}) as hub:
        hub.interfere = redirect
        assert "embed_tokens" in cli("modules", "me/gated", env=hub.env | {"HF_TOKEN": TOKEN}).stdout


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_redirects_that_go_in_a_circle_are_refused(cli, method):
    with serve(DATASET) as hub:
        hub.interfere = lambda handler: failing(302, {"Location": handler.path}, method=method)(handler)
        assert "redirected without end" in cli(*CONVERT, env=hub.env, code=1, timeout=60).stderr


def test_the_environment_is_read_as_huggingface_hub_reads_it(cli, model):
    with serve({"me/gated": files_of(model)}) as hub:
        env = hub.env | {"HOME": os.getcwd(), "HF_HOME": "~/$PLACE", "PLACE": "hf", "HF_HUB_CACHE": ""}
        assert "OFFLINE" in cli("modules", "me/gated", code=1, env=env | {"TRANSFORMERS_OFFLINE": "yes"}).stderr
        cli("modules", "me/gated", env=env | {"HF_TOKEN": f" {TOKEN}\r\n"})
        assert Path("hf/hub/models--me--gated").is_dir()
        Path("hf/token").write_text(f"{TOKEN}\n")
        cli("modules", "me/gated", env=env)
        cli("modules", "me/gated", code=1, env=env | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})


@pytest.mark.parametrize(
    ("selection", "files"), [(["--shard", "4/4"], [0, 3]), (["--indices", "indices.txt"], [0, 1, 3])]
)
def test_a_selection_downloads_only_its_own_files_and_the_first(cli, selection, files):
    Path("indices.txt").write_text("3000, 1999")

    def parquet(first):
        pq.write_table(pa.table({"text": [str(first + index) for index in range(1000)]}), file := io.BytesIO())
        return file.getvalue()

    with serve({"datasets/me/data": {f"train-{index}.parquet": parquet(1000 * index) for index in range(4)}}) as hub:
        cli("inspect", "me/data", *selection, env=hub.env)
    names = sorted(path.name for path in Path(hub.env["HF_HUB_CACHE"]).glob("*/snapshots/*/*"))
    assert names == [f"train-{index}.parquet" for index in files]


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_page_in_a_files_place_does_not_reach_the_cache(cli, method):
    documents = [f"document {number}" for number in range(8)]
    with serve({"datasets/o/d": {"a.txt": "\n".join(documents).encode()}}) as hub:
        pages = [b"<html>Busy</html>"]

        def answer_once(handler):
            if is_due := bool(pages) and handler.command == method and "/resolve/" in handler.path:
                handler.reply(200, pages.pop(), {"Content-Type": "text/html", "ETag": '"abc"'})
            return is_due

        hub.interfere = answer_once
        cli("convert", "o/d", "--out", "out.jsonl", env=hub.env)
    assert not pages and [row["text"] for row in read_rows("out.jsonl")] == documents
