"""The manual's own commands: its `sh` and `python` blocks."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from binary import BINARY
from peer import Peer, conversational, relative_error

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.M | re.S)


def run_blocks(page, **settings):
    shutil.copytree(ROOT / "examples", "examples")
    environment = os.environ | {"PATH": f"{Path(BINARY).parent}{os.pathsep}{os.environ['PATH']}"} | settings
    for language, code in BLOCK.findall(page.read_text()):
        code = code.replace("cargo run --release --", "tokenmill")
        done = subprocess.run(
            ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code],
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{code}\n{done.stderr}"


def test_the_readmes_command_on_the_real_model(pairs):
    run_blocks(ROOT / "README.md")
    found = pq.read_table("ches.parquet").to_pydict()
    for name, expected in Peer("similarity", MODEL).run(list(map(conversational, pairs))).items():
        assert relative_error(found[name], expected) < 2e-2, name


@pytest.mark.parametrize(
    "page", [page.name for page in sorted(ROOT.glob("docs/*.md")) if BLOCK.search(page.read_text())]
)
def test_a_pages_commands(model, page):
    # A folder of the model's name stands in for it.
    shutil.copytree(model, MODEL)
    run_blocks(ROOT / "docs" / page, HOME=os.getcwd())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, heading in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            assert not heading or heading in anchors(page.parent / target), f"{page.name}: {target}#{heading}"
