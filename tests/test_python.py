"""The Python package."""

import inspect
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path
from unittest.mock import Mock

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from binary import read_rows
from checkpoints import PAIRS, random_pairs
from helpers import assistant, rows, user

import tokenmill


def test_every_kind_of_input_gives_the_command_lines_result(model, pairs, cli):
    cli("similarity", PAIRS, "--model", model, "--out", "out.jsonl")
    reversed_twice = datasets.Dataset.from_list(pairs[::-1]).select(range(19, -1, -1))
    for data in (PAIRS, [str(PAIRS)], pairs, iter(pairs), pa.Table.from_pylist(pairs), reversed_twice):
        assert pa.table(tokenmill.similarity(data, model)).to_pylist() == read_rows("out.jsonl")


def test_the_result_is_not_copied_into_pyarrows_memory(model, pairs):
    before = pa.total_allocated_bytes()
    table = tokenmill.embed(pairs * 20, model).table
    assert pa.total_allocated_bytes() - before < table.nbytes / 20


def test_a_model_object_keeps_its_weights(model, pairs):
    loaded = tokenmill.Model(shutil.copytree(model, "copy"), dtype="bf16")
    first = rows(tokenmill.embed(pairs, loaded))
    shutil.rmtree("copy")
    assert rows(tokenmill.embed(pairs, loaded)) == first == rows(tokenmill.embed(pairs, model, dtype="bf16"))
    assert len(tokenmill.tokenize(pairs, loaded).table) == 20


def test_faults_are_exceptions_with_the_command_lines_messages(model, cli):
    with pytest.raises(tokenmill.Error) as raised:
        tokenmill.similarity("absent.jsonl", model)
    assert (
        cli("similarity", "absent.jsonl", "--model", model, "--out", "o", code=1).stderr == f"error: {raised.value}\n"
    )
    with pytest.raises(tokenmill.UsageError, match="max_lenght"):
        tokenmill.similarity(PAIRS, model, max_lenght=3)


def test_a_result_does_not_pass_off_a_later_jobs_file_as_its_own():
    first = tokenmill.convert([{"text": "a"}], out="out.parquet")
    second = tokenmill.convert([{"text": "b"}], out="out.parquet", overwrite=True)
    assert second.table["text"].to_pylist() == ["b"]
    with pytest.raises(tokenmill.UsageError, match="no longer the file"):
        first.to_pandas()
    for job in (tokenmill.dedup, tokenmill.report, lambda result: tokenmill.merge([result])):
        with pytest.raises(tokenmill.UsageError, match="no longer the file"):
            job(first)


def test_a_results_folder_is_still_its_own_after_datasets_has_cached_rows_there():
    result = tokenmill.convert([{"text": "a"}], out="out")
    datasets.load_from_disk("out").map(lambda row: {"length": len(row["text"])})
    assert list(Path("out").glob("cache-*")) and rows(tokenmill.convert(result)) == [{"row": 0, "text": "a"}]


def test_a_datasets_columns_and_lazy_rows_are_taken():
    dataset = datasets.Dataset.from_dict({"q": ["a", "b"], "text": ["c", "d"]})
    found = tokenmill.convert({"prompt": dataset["q"], "completion": dataset["text"]}).table
    assert (found["prompt"].to_pylist(), found["completion"].to_pylist()) == (["a", "b"], ["c", "d"])
    mapped = dataset.map(lambda row: {"found": tokenmill.convert([row]).table["text"][0].as_py()})
    assert list(mapped["found"]) == ["c", "d"]


def test_a_result_knows_its_own_files(monkeypatch):
    data = [{"text": "a"}, {"text": 1}]
    first, second = (tokenmill.convert(data, skip_bad_rows=True, out=name) for name in ("a.parquet", "b.parquet"))
    tokenmill.convert(data[::-1], skip_bad_rows=True, out="b.parquet", overwrite=True)
    monkeypatch.chdir("..")
    assert [row.row for row in first.dropped] == [1] and rows(first) == rows(tokenmill.convert(first))
    with pytest.raises(tokenmill.UsageError, match="no longer the file"):
        list(second.dropped)


def test_a_copy_of_a_model_outlives_it(model, tokenizer):
    copied = pickle.loads(pickle.dumps(tokenmill.Model(model, tokenizer=tokenizer)))
    assert rows(tokenmill.tokenize(PAIRS, copied)) == rows(tokenmill.tokenize(PAIRS, model))


def test_a_model_that_has_run_works_in_a_forked_process(model):
    script = f"""
import multiprocessing, tokenmill
model = tokenmill.Model({model!r})
def run():
    return tokenmill.similarity({str(PAIRS)!r}, model, limit=2).table.to_pylist()
expected = run()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(run).get(timeout=60) == expected
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_ctrl_c_stops_a_job_that_has_released_the_gil(model, monkeypatch):
    def interrupt():
        while not Path("out.parquet.partial/checkpoint").exists() and not Path("out.parquet").exists():
            threading.Event().wait(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setenv("TOKENMILL_CHECKPOINT_MS", "0")
    data = random_pairs(5000, 90, 90)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        tokenmill.embed(data, model, out="out.parquet")
    assert Path("out.parquet.partial/checkpoint").exists() and not Path("out.parquet").exists()


@pytest.mark.parametrize("name", [name for name in tokenmill.__all__ if name.islower()])
def test_the_typed_keywords_are_the_commands_flags(cli, name):
    flags = {
        flag.replace("-", "_") for flag in re.findall(r"^ +(?:-\w, )?--([\w-]+)", cli(name, "--help").stdout, re.M)
    }
    function = getattr(tokenmill, name)
    typed = function.__annotations__["keywords"].__args__[0].__optional_keys__ | function.__annotations__.keys()
    typed = {keyword.removesuffix("_") for keyword in typed}
    assert flags - typed == {"help", "json", "quiet"} and typed - flags <= {
        "progress",
        "keywords",
        "return",
        "data",
        "result",
        "shards",
    }


def test_the_package_needs_no_pytorch_and_has_the_command(model):
    script = (
        f"import sys, tokenmill; tokenmill.embed({str(PAIRS)!r}, {model!r}).table; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    done = subprocess.run(
        [sys.executable, "-m", "tokenmill", "inspect", "absent.jsonl"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "error: absent.jsonl: there is no such file or folder\n")


def test_values_that_would_be_misread_are_refused_and_results_chain(model, pairs):
    for keywords in ({"indices": np.array([False, True])}, {"indices": [1.5]}, {"bos": False}, {"threads": 0}):
        with pytest.raises(tokenmill.UsageError):
            tokenmill.tokenize(pairs, model, **keywords)
    assert tokenmill.convert(pairs, indices=np.array([3, 1])).table["row"].to_pylist() == [3, 1]
    shouted = datasets.Dataset.from_dict({"text": ["a"]}).with_transform(
        lambda rows: {"text": [t.upper() for t in rows["text"]]}
    )
    assert tokenmill.convert(shouted).table["text"].to_pylist() == ["A"]
    scores = tokenmill.similarity(PAIRS, model, out="scores.parquet")
    assert (
        len(tokenmill.select(pairs, scores, by="ches", lowest=2).table) == 2 and tokenmill.report(scores).path.exists()
    )


def test_what_people_hold_is_taken(pairs):
    columns = {name: [pair[name] for pair in pairs] for name in pairs[0]}
    expected = rows(tokenmill.convert(pairs))
    for data in (columns, pd.DataFrame(columns), pl.DataFrame(columns), pl.LazyFrame(columns), pd.Series(pairs)):
        assert rows(tokenmill.convert(data)) == expected
    chats = [row["prompt"] + row["chosen"] for row in expected]
    for series in (
        pd.Series,
        pl.Series,
        pa.array,
        np.array,
        lambda values: datasets.Dataset.from_dict({"a": values})["a"],
    ):
        assert tokenmill.convert(series(columns["prompt"])).to_pandas()["text"].tolist() == columns["prompt"]
        assert tokenmill.convert(series(chats)).table["messages"].to_pylist() == chats
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(pairs))
    for data, message in [(splits, "splits"), (pairs[0], "one row"), ({"a": [1], "b": []}, "differ in length")]:
        with pytest.raises(tokenmill.UsageError, match=message):
            tokenmill.convert(data)


def test_a_frames_template_arguments_are_rendered_as_they_are(model):
    arguments = [{"n": 1}, {"n": 2.5}]
    frame = pd.DataFrame({"messages": [[user("a"), assistant("b")]] * 2, "chat_template_kwargs": arguments})
    Path("t.jinja").write_text("{{ n }}{% for message in messages %}{{ message.content }}{% endfor %}")
    for held in (frame, tokenmill.dedup(frame)):
        result = tokenmill.tokenize(held, model, chat_template="t.jinja", with_text=True, train_on="all")
        assert result.table["text"].to_pylist() == ["1ab", "2.5ab"]


def test_weights_with_labels_go_to_the_datasets_of_those_names():
    named = {"a": {"text": ["a"]}, "b": {"text": ["b"]}}
    for weights in ({"b": 3, "a": 1}, pd.Series({"b": 3, "a": 1}), pd.Series([9, 1, 3])[1:], [1, 3]):
        assert sorted(tokenmill.mix(named, weights=weights, rows=4).table["text"].to_pylist()) == list("abbb")
    with pytest.raises(tokenmill.UsageError, match=r"`weights` names \['b', 'c'\]"):
        tokenmill.mix(named, weights=pd.Series({"b": 3, "c": 1}), rows=4)


def test_objects_go_into_a_frame_and_out_of_one_unchanged(model):
    def row(identifier, arguments):
        call = {"type": "function", "function": {"name": "pay", "arguments": arguments}}
        tool = {"type": "function", "function": {"name": "pay", "parameters": dict.fromkeys(arguments, {})}}
        return {"id": identifier, "messages": [user("Pay."), assistant("", tool_calls=[call])], "tools": [tool]}

    data = [row(1, {"amount": 5, "to": "shop", "memo": None}), row("b", {"to": "bank", "amount": 2.5})]
    Path("t.jinja").write_text("{{ tools | tojson }}{{ messages | tojson }}")
    frame = pd.DataFrame(data)
    for held in (frame, tokenmill.convert(data).to_pandas()):
        result = tokenmill.tokenize(held, model, chat_template="t.jinja", with_text=True, train_on="all")
        assert result.table["text"].to_pylist() == [
            json.dumps(row["tools"]) + json.dumps(row["messages"]) for row in data
        ]
    assert frame.to_dict("records") == data
    assert tokenmill.convert(frame, keep="id").to_pandas()["id"].tolist() == [1, "b"]
    plain = pd.DataFrame({"text": ["a", "b"], "source": [{"x": 1}, {"y": 2}], "column_name": ["c", "d"]})
    assert tokenmill.convert(plain, keep="source").table["source"] == pa.table(plain)["source"]
    numbered = pd.DataFrame({"text": ["a", "b"]}, index=pd.RangeIndex(10, 30, 10, name="id"))
    assert tokenmill.convert(numbered, keep="all").table["id"].to_pylist() == [10, 20]
    halved = pd.DataFrame({"text": ["a", "\ud83d", None]}, dtype=object)
    assert [row.row for row in tokenmill.convert(halved, skip_bad_rows=True).dropped] == [1, 2]


def test_a_result_in_memory_is_selected_from_reported_on_and_shown_as_text(model, pairs):
    pairs[0]["prompt"] = "<script>"
    scores = tokenmill.similarity(pairs, model, keep="prompt")
    lowest = int(np.argmin(scores.table["ches"]))
    assert tokenmill.select(pairs, scores, by="ches", lowest=1).table["row"].to_pylist() == [lowest]
    page = tokenmill.report(scores, data=pairs)
    assert page.path is None and "ln_ches" in page.html and "shows no texts" not in page.html
    assert "<td>&lt;script&gt;</td>" in scores._repr_html_() and "20 read" in repr(scores)


@pytest.mark.parametrize("name", [name for name in tokenmill.__all__ if name.islower()])
def test_help_explains_every_keyword(name):
    function = getattr(tokenmill, name)
    for keyword in function.__annotations__["keywords"].__args__[0].__optional_keys__:
        assert keyword in inspect.signature(function).parameters and f"\n    {keyword}: " in function.__doc__
    assert " --" not in function.__doc__


def test_messages_name_keywords_and_count_rows_from_0():
    with pytest.raises(tokenmill.Error, match=r"the list of rows, row 1: .*`skip_bad_rows=True`"):
        tokenmill.convert([{"text": "a"}, {"text": 5}])
    with pytest.raises(tokenmill.Error, match=r"column=\{'\w+': "):
        tokenmill.convert([{"frage": "Was ist das?", "antwort": "Ein Test, und zwar ein kurzer."}])


def test_a_notebook_is_shown_progress(model, monkeypatch):
    shown = []
    handle = types.SimpleNamespace(update=lambda line, raw: shown.append(line["text/plain"]))
    shell = types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=lambda *_, **__: handle))
    tokenmill.embed(random_pairs(2000, 90, 90), model)
    assert "%" in shown[-2] and shown[-1] == ""


@pytest.mark.parametrize("name", [name for name in tokenmill.__all__ if name.islower()])
def test_short_help_fits_a_screen(cli, name):
    assert len(cli(name, "-h").stdout.splitlines()) <= 44


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        ([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}], "Each row is a single message"),
        (["Hello world", "Another text"], "Strings are paths"),
        (pd.DataFrame({"prompt": ["a", "b"], "completion": ["c", 4]}), "row 1: field `completion`"),
    ],
)
def test_data_in_a_wrong_shape_gets_advice(data, advice):
    with pytest.raises(tokenmill.Error, match=advice):
        tokenmill.convert(data)


def test_tools_that_differ_never_become_one_struct(monkeypatch):
    tools = [[{"type": "function", "function": {"name": "f", "parameters": {f"p{row}": {}}}}] for row in range(1000)]
    frame = pd.DataFrame({"messages": [[user("q"), assistant("a")]] * len(tools), "tools": tools})
    array = Mock(wraps=pa.array)
    monkeypatch.setattr(pa, "array", array)
    result = tokenmill.convert(frame)
    columns = [call.args[0] for call in array.call_args_list if getattr(call.args[0], "name", None) == "tools"]
    assert max(len(column) for column in columns if column.dtype == object and isinstance(column.iloc[0], list)) < 1000
    assert result.to_pandas()["tools"].tolist() == tools


@pytest.mark.parametrize("change", ["shuffle", "filter", "add_column"])
def test_a_dataset_is_not_handed_over_as_many_slices_of_one_array(change):
    texts = [f"text {row}" for row in range(2000)]
    data = datasets.Dataset.from_dict({"class": [row % 2 for row in range(len(texts))]})
    data = data.cast_column("class", datasets.ClassLabel(names=["even", "odd"]))
    data = data.map(lambda row: row, writer_batch_size=20).add_column("text", texts)
    if change != "add_column":
        data = data.shuffle(seed=0) if change == "shuffle" else data.filter(lambda row: row["class"])
    _, batches = tokenmill._data.source(data)
    assert sum(batch.get_total_buffer_size() for batch in batches) < 2 * sum(batch.nbytes for batch in batches)
    result = tokenmill.convert(data, keep="class").to_dataset()
    assert result["text"][:] == data["text"][:] and result.features["class"] == data.features["class"]


def test_a_shuffled_datasets_sound_is_not_copied_and_nothing_is_printed(capfd):
    sound = {"bytes": b"x" * 2_300_000, "path": "a.wav"}
    for columns in [{}, {"sound": [sound] * 2}]:
        data = datasets.Dataset(pa.table({"text": ["a", "b"], **columns})).select([1, 0] * 500)
        assert tokenmill.convert(data, progress=False).table["text"].to_pylist() == ["b", "a"] * 500
    _, batches = tokenmill._data.source(data)
    assert pa.Table.from_batches(batches).get_total_buffer_size() < 3 * len(sound["bytes"])
    assert capfd.readouterr() == ("", "")


def test_select_and_report_on_a_filtered_frame(model, pairs):
    frame = pd.DataFrame(pairs[:3], index=[10, 20, 40])
    result = tokenmill.similarity(frame, model)
    with pytest.raises(tokenmill.Error, match="result 0 of `scores`"):
        tokenmill.select(frame, result, lowest=1)
    picked = tokenmill.select(frame, result, by="ches", lowest=90)
    assert picked.table.column_names == ["row", *frame.columns] and "fewer than 90 rows" in str(picked)
    assert "nothing was filtered" in str(tokenmill.select(frame, result, by="ches"))
    assert "as `data` to show them (the rows came from" in str(tokenmill.report(result))


def test_a_result_in_a_parquet_file_is_a_table_too(model):
    data = [{"text": "a b"}, {"text": "c"}]
    assert tokenmill.tokenize(data, model, out="a.parquet").table.to_pylist() == rows(tokenmill.tokenize(data, model))
    with pytest.raises(tokenmill.UsageError, match="the result is in"):
        tokenmill.tokenize(data, model, out="a.jsonl").to_pandas()


def test_a_dict_is_not_made_into_a_system_prompt():
    with pytest.raises(tokenmill.UsageError, match="`system` takes no dict"):
        tokenmill.convert([{"messages": [user("q")]}], system={"content": "Be brief."})


def test_a_line_break_in_a_name_makes_no_line_of_the_summary():
    said = str(tokenmill.convert([{"text": "a", "x\nrows      9 read": 1}]))
    assert len(re.findall("^rows", said, re.MULTILINE)) == 1


def test_a_stream_of_tables_is_refused_with_a_remedy():
    stream = datasets.Dataset.from_dict({"text": ["a"]}).to_iterable_dataset().with_format("arrow")
    with pytest.raises(tokenmill.UsageError, match=r"with_format\(None\)"):
        tokenmill.convert(stream)
    assert tokenmill.convert(stream.with_format(None)).table["text"].to_pylist() == ["a"]


def test_a_series_is_a_row_and_not_a_table():
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert tokenmill.convert([pd.Series(chat)]).table["messages"].to_pylist() == [chat]
