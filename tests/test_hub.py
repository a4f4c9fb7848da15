"""Models and datasets by their Hub ids."""

import json
from pathlib import Path

import huggingface_hub
from binary import read_rows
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


def test_a_gated_model_needs_a_token(cli, model):
    with serve({"me/gated": files_of(model)}) as hub:
        assert "HF_TOKEN" in cli("modules", "me/gated", code=1, env=hub.env).stderr
        assert "parameters" in cli("modules", "me/gated", env=hub.env | {"HF_TOKEN": TOKEN}).stdout
