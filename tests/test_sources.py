"""Files as people have them."""

import csv
import gzip
import io
import itertools
import json
import os
import random
import resource
import threading
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from binary import read_rows, write_rows
from helpers import assistant, chat, reasons, rows, user
from peer import conversational

import tokenmill

PAIRS = [
    {"prompt": 'Say "a, b; c"', "chosen": "one\ntwo", "rejected": "é 日本語 😀"},
    {"prompt": " spaced ", "chosen": "=1+1", "rejected": ""},
    {"prompt": "[1]", "chosen": "007", "rejected": "null"},
]
EXPECTED = [{"row": index, **conversational(pair)} for index, pair in enumerate(PAIRS)]
LINES = "".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in PAIRS)


def delimited(separator=",", header=tuple(PAIRS[0]), ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending).writerows([header, *(p.values() for p in PAIRS)])
    return text.getvalue()


def arrow(writer):
    table, sink = pa.Table.from_pylist(PAIRS), io.BytesIO()
    with writer(sink, table.schema) as file:
        file.write_table(table)
    return sink.getvalue()


def with_the_largest_window(content):
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return stream.compress(content) + stream.flush()


FILES = {
    "plain.jsonl": LINES.encode(),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(PAIRS, indent=2).encode(),
    "array.json.zst": zstandard.compress(json.dumps(PAIRS).encode()),
    "long.jsonl.zst": with_the_largest_window(LINES.encode()),
    "members.jsonl.gz": gzip.compress(LINES[:30].encode()) + gzip.compress(LINES[30:].encode()),
    "UPPER.JSONL": LINES.replace('"prompt"', '"Prompt"').encode(),
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "wide.jsonl": LINES.encode("utf-16"),
    "wide.json": json.dumps(PAIRS).encode("utf-16"),
    "plain.csv": delimited().encode(),
    "plain.tsv.gz": gzip.compress(delimited("\t").encode()),
    "excel.csv": delimited(";", ("PROMPT", " Chosen", "Rejected "), "\r\n").encode("utf-8-sig"),
    "titled.csv": ("My export,,\n\n" + delimited() + ",,\n\n").encode(),
    "labelled.csv": ("Question,Best answer,Worst answer\n" + delimited()).encode(),
    "described.csv": ("System,v2,May\nMade by,an export,\n" + delimited()).encode(),
    "typed.csv": (
        'prompt, chosen, rejected\n"Say ""a, b; c""", "one\ntwo", é 日本語 😀\n spaced , =1+1, \n[1], 007, null\n'
    ).encode(),
    "wide.csv": delimited("\t").encode("utf-16"),
    "file.parquet": arrow(pq.ParquetWriter),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows(name):
    Path(name).write_bytes(FILES[name])
    assert rows(tokenmill.convert(name)) == EXPECTED


@pytest.mark.parametrize("with_index", [False, True])
@pytest.mark.parametrize(
    "columns",
    [
        {"id": [1, 2, 3], "text": ["a", "A table:\n| Input | Output |\n|---|---|\n| 1 | 2 |", "b"]},
        {"id": [1, 2, 3], "text": ["a", "Write it as\nquestion;answer\nfoo;bar", "b"]},
        {"text": ["a", "b", "c"], "kind": ["news", "text", "news"], "part": ["web", "context", "web"]},
        {"id": [1, 2], "text": ["What?", "b"], "type": ["question", "a"], "modality": ["text", "b"]},
        {"id": [1, 2, 3], "text": ["a", "Its fields: instruction, input, output", "Use | Input | Output | here"]},
    ],
    ids=["markdown", "semicolons", "values", "first values", "prose"],
)
@pytest.mark.parametrize("separator", ",\t")
def test_known_names_within_a_table_are_not_its_header(columns, with_index, separator):
    pd.DataFrame(columns).to_csv("a.csv", index=with_index, sep=separator)
    assert tokenmill.convert("a.csv").table["text"].to_pylist() == columns["text"]


def test_a_table_within_a_cell_is_not_the_header_under_a_title():
    text = "A table:\n| Input | Output |\n| 1 | 2 |"
    Path("a.csv").write_text(f'My export\nid,text,\n1,"{text}",\n')
    assert tokenmill.convert("a.csv").table["text"].to_pylist() == [text]


@pytest.mark.parametrize(
    ("table", "names", "column"),
    [
        ("word\napple\ntext\ncherry\n", "`word`", {"text": "word"}),
        ("en,de\ncat,Katze\ninput,output\nx,y\n", "`en`, `de`", {"prompt": "en", "response": "de"}),
    ],
)
def test_a_title_that_may_be_the_tables_own_rows_is_named_with_a_remedy(table, names, column):
    Path("a.csv").write_text(table)
    assert f"If the header is {names}, rows were left out" in str(tokenmill.convert("a.csv"))
    assert len(tokenmill.convert("a.csv", column=column).table) == 3


def test_pandas_index_beside_one_column_does_not_make_the_header_a_title():
    pd.DataFrame({"body": ["first doc", "second doc"]}).to_csv("a.csv")
    with pytest.raises(tokenmill.Error, match="Found: `Unnamed: 0`, `body`"):
        tokenmill.convert("a.csv")


def test_a_waived_column_does_not_make_a_title_the_header():
    Path("a.csv").write_text("My export,,,\nsystem,prompt,chosen,rejected\nBe brief,Hi,Hello,No\n")
    assert tokenmill.convert("a.csv", column={"system": ""}).table["prompt"].to_pylist() == [[user("Hi")]]


def test_indices_may_come_through_a_pipe(cli):
    Path("a.txt").write_text("a\nb\nc\n")
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=["2, 0"], daemon=True).start()
    cli("convert", "a.txt", "--indices", "pipe", "--out", "piped.jsonl", timeout=60)
    assert [row["text"] for row in read_rows("piped.jsonl")] == ["c", "a"]


def test_indices_are_read_as_numpy_pandas_and_arrow_give_them_or_are_refused():
    data = {"text": list("abcdef")}
    np.savetxt("floats.txt", [3, 5])
    pd.Series([3, 5]).to_csv("plain.csv", index=False, header=False)
    Path("wrapped.txt").write_text("3,\n5,\n")
    for indices in ["floats.txt", "plain.csv", "wrapped.txt", pa.chunked_array([[3], [5]]), pd.Series([3, 5])]:
        assert tokenmill.convert(data, indices=indices).table["row"].to_pylist() == [3, 5]
    pd.Series([3, 5]).to_csv("indexed.csv")
    pd.Series([3, 5]).to_csv("headless.csv", header=False)
    pd.Series([3, 5]).to_csv("tabs.tsv", header=False, sep="\t")
    np.save("binary.npy", [3, 5])
    np.savetxt("fractions.txt", [0.5])
    refusals = [("indexed.csv", "two columns"), ("headless.csv", "two columns"), ("tabs.tsv", "two columns")]
    refusals += [("binary.npy", "not UTF-8 text")]
    refusals += [("fractions.txt", "is not a row index"), (pd.DataFrame([3, 5]), "DataFrame"), (5, "one column")]
    for indices, cause in refusals:
        with pytest.raises(tokenmill.Error, match=cause):
            tokenmill.convert(data, indices=indices)


def test_bytes_are_not_taken_for_text():
    for columns in [{"text": [b"a"]}, {"image": [b"a"]}, {"prompt": ["a"], "responses": [[b"b", b"c"]]}]:
        with pytest.raises(tokenmill.Error, match=f"`{list(columns)[-1]}` holds bytes"):
            tokenmill.convert(pa.table(columns))
    with pytest.raises(tokenmill.Error, match="`messages` holds bytes"):
        tokenmill.convert(pa.Table.from_pylist([chat(b"a", b"b")]))
    assert len(tokenmill.convert(pa.Table.from_pylist([{"messages": [user("a", hash=b"a")]}])).table) == 1
    nested = pa.Table.from_pylist([{"data": {"raw": b"a", "decoded": "a"}}])
    with pytest.raises(tokenmill.Error, match="`data.raw` holds bytes"):
        tokenmill.convert(nested, column={"text": "data.raw"})
    assert rows(tokenmill.convert(nested, column={"text": "data.decoded"}), "row") == [{"text": "a"}]
    assert rows(tokenmill.convert(pa.table({"text": ["a"], "image": [b"b"]})), "row") == [{"text": "a"}]


def test_a_class_is_not_taken_for_its_index():
    columns = {"instruction": ["q", "r"], "output_1": ["a", "b"], "output_2": ["c", "d"], "preference": [1, 2]}
    dataset = datasets.Dataset.from_dict(columns | {"topic": ["maths", "code"]}).class_encode_column("topic")
    dataset.save_to_disk("saved")
    for wanted in ("code", dataset.features["topic"].str2int("code")):
        assert tokenmill.convert("saved", where={"topic": wanted}).table["row"].to_pylist() == [1]
    with pytest.raises(tokenmill.Error, match="`preference` holds the indices of its classes `1`, `2`"):
        tokenmill.convert(dataset.class_encode_column("preference"))


def test_a_column_that_only_the_folders_names_hold_is_named():
    frame = pd.DataFrame({"prompt": ["a", "b"], "completion": ["c", "d"], "label": [True, False]})
    frame.to_parquet("seed=1", partition_cols=["label"])
    for data in ("seed=1", "seed=1/*/*.parquet"):
        assert "the rows lack `label`, which" in str(tokenmill.convert(data))


def test_folders_globs_and_standard_input(cli):
    dataset = datasets.Dataset.from_list(PAIRS)
    dataset.save_to_disk("saved", num_shards=2)
    datasets.DatasetDict(train=dataset.select([0]), test=dataset).save_to_disk("splits")
    Path("parts").mkdir()
    for index, pair in enumerate(PAIRS):
        write_rows(f"parts/{index}.jsonl", [pair])
    for data, options in [("saved", {}), ("splits", {"split": "test"}), ("parts", {}), ("parts/*.jsonl", {})]:
        assert rows(tokenmill.convert(data, **options)) == EXPECTED
    cli("convert", "-", "--out", "piped.jsonl", input=LINES)
    assert read_rows("piped.jsonl") == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_has_a_document_on_each_line(encoding):
    Path("a.txt").write_bytes("one, two\r\n\r\n é \r\n".encode(encoding))
    assert tokenmill.convert("a.txt").table["text"].to_pylist() == ["one, two", " é "]


def test_a_column_that_is_null_for_long_and_tools_that_differ_survive_parquet():
    tools = [[{"name": "f", "parameters": {"properties": {key: {"type": "string"}}}}] for key in "xy"]
    data = [chat("a", "b") | {"note": None, "tools": tools[0]}] * 12000 + [
        chat("c", "d") | {"note": "late", "tools": tools[1]}
    ]
    tokenmill.convert(data, keep="note", out="out.parquet")
    tokenmill.convert("out.parquet", keep="note", split="train[-1:]", out="last.jsonl")
    assert read_rows("last.jsonl") == [{"row": 12000, **data[-1]}]


def test_the_nulls_that_arrow_adds_do_not_reach_the_prompt(model):
    Path("t.jinja").write_text("{{ tools | tojson }}{{ messages | tojson }}")
    call = {"function": {"name": "f", "arguments": {"x": 1}}}
    data = [
        {"messages": [user("a"), assistant("", tool_calls=[call])], "tools": [{"name": "f", "parameters": {"x": 1}}]},
        {"messages": [user("a"), assistant("b")], "tools": [{"name": "g", "parameters": {"y": 2}}]},
    ]
    result = tokenmill.tokenize(
        pa.Table.from_pylist(data), model, chat_template="t.jinja", with_text=True, train_on="all"
    )
    assert result.table["text"].to_pylist() == [json.dumps(row["tools"]) + json.dumps(row["messages"]) for row in data]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES.encode() + b'{"prompt": "x", }\n', "a.jsonl, line 4: invalid JSON"),
        (
            "a.jsonl",
            LINES.encode() + b'{"prompt": "x", "chosen": 3, "rejected": ""}',
            "line 4: field `chosen`: expected",
        ),
        ("a.jsonl", LINES.encode() + b'{"prompt": "\xe9"}', "line 4: invalid UTF-8"),
        ("a.jsonl", b'{"good": "a", "bad": "b", "chosen": "c"}', "--column rejected="),
        ("a.jsonl", b'{"text": ' + b"[" * 200 + b"]" * 200 + b"}", "128 levels"),
        ("a.jsonl", json.dumps({"prompt": "a", "responses": ["b"] * 1025}).encode(), "limit of 1024"),
        ("a.jsonl", b"\n\n", "empty"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        ("a.json", json.dumps(PAIRS).encode()[:-1], "a.json"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "truncated"),
        ("a.parquet", FILES["file.parquet"][:-20], "truncated"),
        ("a.csv", b'prompt,chosen,rejected\na,"b,c\nd,e,f\n', "line 2: a quote opens"),
        ("a.csv", b"prompt,chosen,rejected\na,b,c\na,b,c,d\n", "line 3: it has 4 cells"),
        ("a.csv", 2 * '"prompt","completion"\na,b\n'.encode("utf-8-sig"), "line 3: it repeats the header"),
        ("a.csv", 2 * b",prompt,completion\n0,a,b\n", "line 3: it repeats the header"),
        (
            "a.jsonl",
            json.dumps({"custom_id": "1", "body": chat("a")}).encode(),
            "pass `--column messages=body.messages`",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_nothing(cli, name, content, message):
    Path(name).write_bytes(content)
    assert message in cli("convert", name, "--out", "out.parquet", code=1).stderr
    assert [path.name for path in Path().iterdir()] == [name]


def test_bad_rows_can_be_listed_instead():
    Path("a.jsonl").write_text('{"text": "a"}\nnonsense\n{"text": 1}\n{"text": "b"}\n{"text": "a"}\n')
    result = tokenmill.convert("a.jsonl", skip_bad_rows=True, out="out.jsonl")
    assert [row["row"] for row in read_rows("out.jsonl")] == [0, 3, 4]
    assert reasons(result) == {1: "malformed", 2: "malformed"} and "line 3: field `text`" in result.dropped[1].detail
    summary = tokenmill.inspect("a.jsonl").summary
    assert [row["row"] for row in summary["bad_rows"]] == [1, 2] and summary["counts"]["duplicates"] == 1


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.gz", "a.csv.gz", "a.txt.gz"])
def test_an_endless_row_is_refused_within_a_gigabyte(cli, name):
    opening = {"a.json.gz": b'[{"text": "', "a.csv.gz": b'text\n"'}.get(name, b'{"text": "')
    Path(name).write_bytes(gzip.compress(opening) + gzip.compress(b"a" * (1 << 24)) * 256)
    cap = lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))  # noqa: E731
    assert (
        "--max-row-bytes" in cli("convert", name, "--out", "out.jsonl", "--threads", 2, code=1, preexec_fn=cap).stderr
    )


def test_times_with_a_zone_are_carried_and_unused_columns_are_named():
    times = pa.array([0, 10**9], pa.timestamp("s", "UTC")), pa.array([0, None], pa.timestamp("ms", "Europe/Oslo"))
    source = pa.table({"text": ["a", "b"], "sent": times[0], "read": times[1]})
    result = tokenmill.convert(source, keep="sent,read")
    assert result.table.drop_columns("row") == source and "does not use `sent`, `read`" in result.summary["notes"][0]


def test_unused_columns_and_earlier_row_groups_are_not_decoded(model):
    """They are damaged here, so to decode them would be an error."""
    table = pa.table({"text": [str(index) for index in range(8192)], "blob": [b"x"] * 8192})
    pq.write_table(table, "a.parquet", row_group_size=2048)
    content, metadata = bytearray(Path("a.parquet").read_bytes()), pq.read_metadata("a.parquet")
    for group, column in [(1, 0), (1, 1), (3, 1)]:
        chunk = metadata.row_group(group).column(column)
        content[chunk.dictionary_page_offset : chunk.dictionary_page_offset + 20] = b"\xff" * 20
    Path("a.parquet").write_bytes(content)
    for options in [{"shard": "8/8"}, {"split": "train[-1024:]"}, {"indices": range(8191, 7167, -1)}]:
        found = tokenmill.tokenize("a.parquet", model, with_text=True, **options).table.to_pydict()
        assert sorted(found["row"]) == list(range(7168, 8192)) and found["text"] == list(map(str, found["row"]))
    found = tokenmill.tokenize("a.parquet", model, with_text=True, indices=[8000, 5, 4096])
    assert found.table["text"].to_pylist() == ["8000", "5", "4096"]
    with pytest.raises(tokenmill.Error, match="damaged"):
        tokenmill.tokenize("a.parquet", model, split="train[-1024:]", keep="blob")


@pytest.mark.parametrize("seed", range(12))
def test_listed_rows_of_parquet_files_are_those_that_pyarrow_takes(seed):
    rng = random.Random(seed)
    parts = lambda: [{"a": rng.choice([None, "x" * rng.randrange(9)])} for _ in range(rng.randrange(4))]  # noqa: E731
    records = [{"text": f"row {n}", "parts": rng.choice([None, parts()]), "n": n % 7 or None} for n in range(900)]
    table = pa.Table.from_pylist(records)
    cuts = [0, *sorted(rng.choices(range(1, 900), k=3)), 900]
    for number, (start, end) in enumerate(itertools.pairwise(cuts)):
        encodings = {"text": rng.choice(["PLAIN", "DELTA_BYTE_ARRAY"]), "n": "DELTA_BINARY_PACKED"}
        pq.write_table(
            table[start:end],
            f"{number}.parquet",
            row_group_size=rng.choice([1, 50, 1000]),
            data_page_size=64,
            write_batch_size=8,
            data_page_version=rng.choice(["1.0", "2.0"]),
            **rng.choice([{}, {"use_dictionary": False, "column_encoding": encodings}]),
        )
    for count in [1, 6, 600]:
        indices = rng.choices(range(900), k=count)
        found = tokenmill.convert("*.parquet", indices=indices, keep="parts,n").table
        assert found["row"].to_pylist() == indices
        assert found.drop_columns("row").to_pylist() == table.take(indices).to_pylist()


@pytest.mark.parametrize(("name", "step"), [("a.parquet", 1), ("a.arrow", 8)])
def test_a_table_with_one_byte_damaged_is_read_or_refused_by_name(name, step, capfd):
    """In Arrow, the bytes are those that hold the signs of its lengths."""
    table = pa.table({"text": ["a", "b", "c"]})
    if name == "a.parquet":
        pq.write_table(table, name, compression="none", store_schema=False)
    else:
        with pa.ipc.new_file(name, table.schema) as writer:
            writer.write_table(table)
    sound, messages = Path(name).read_bytes(), []
    for position, byte in itertools.product(range(step - 1, len(sound), step), [b"\x00", b"\x7f", b"\xff"]):
        Path(name).write_bytes(sound[:position] + byte + sound[position + 1 :])
        try:
            tokenmill.convert(name, indices=[2])
        except tokenmill.Error as error:
            messages.append(str(error))
    # The format's own reader panics on these.
    assert any(name in message and "its parts contradict each other" in message for message in messages)
    assert "panicked" not in capfd.readouterr().err


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_a_parquet_page_that_fails_its_checksum_is_refused(version, use_dictionary):
    table = pa.table({"text": ["pay 100", "thanks"]})
    options = {"data_page_version": version, "use_dictionary": use_dictionary, "write_statistics": False}
    pq.write_table(table, "a.parquet", compression="none", write_page_checksum=True, **options)
    assert tokenmill.convert("a.parquet").table["text"] == table["text"]
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes().replace(b"pay 100", b"pay 900"))
    with pytest.raises(OSError, match="CRC"):
        pq.read_table("a.parquet", page_checksum_verification=True)
    with pytest.raises(tokenmill.Error, match=r"a\.parquet.*checksum"):
        tokenmill.convert("a.parquet")


def test_parquets_own_json_type_is_parsed_and_kept():
    pair = {"prompt": "a\nb", "chosen": assistant("good"), "rejected": assistant("bad")}
    table = pa.table({name: pa.array([json.dumps(value)], pa.json_()) for name, value in pair.items()})
    pq.write_table(table, "a.parquet", store_schema=False)
    expected = tokenmill.convert([pair]).table
    assert tokenmill.convert("a.parquet").table == expected
    for out in ("out.jsonl", "out.parquet", "out"):
        tokenmill.dedup("a.parquet", out=out)
        assert tokenmill.convert(out).table == expected


def test_a_structured_answer_of_parquets_json_type_stays_text():
    answers = ['{"answer": 1}', "[1,2,]", '["a"]']
    table = pa.table({"asked": pa.array(['"q"'] * 3, pa.json_()), "completion": pa.array(answers, pa.json_())})
    pq.write_table(table, "a.parquet", store_schema=False)
    found = tokenmill.convert("a.parquet", column={"prompt": "asked"}).table
    assert found["prompt"].to_pylist() == ["q"] * 3 and found["completion"].to_pylist() == answers


def test_a_result_knows_rows_with_parquets_json_type_by_their_text():
    """The first release read such a column as text."""
    texts = ['"a"', '"b"']
    pq.write_table(pa.table({"text": texts}), "a.parquet")
    tokenmill.dedup("a.parquet", out="old.jsonl")
    pq.write_table(pa.table({"text": pa.array(texts, pa.json_())}), "a.parquet", store_schema=False)
    assert tokenmill.select("a.parquet", "old.jsonl", if_="row == 0").table["text"].to_pylist() == ["a"]


def test_files_that_spark_has_not_committed_are_named():
    for folder in ("data/done", "data/_temporary/0"):
        Path(folder).mkdir(parents=True)
        pq.write_table(pa.table({"text": [folder]}), f"{folder}/part-00000.parquet")
    result = tokenmill.convert("data")
    assert result.table["text"].to_pylist() == list(datasets.load_dataset("./data", split="train")["text"])
    assert "`_temporary/0/part-00000.parquet`" in str(result)


def test_tools_that_a_table_has_padded_with_nulls_are_counted():
    def row(parameter):
        function = {"name": "f", "parameters": {"type": "object", "properties": {parameter: {"type": "string"}}}}
        return {"messages": [user("a"), assistant("b")], "tools": [{"type": "function", "function": function}]}

    data = [row("city"), row("day")]
    assert not tokenmill.convert(data).summary["warnings"]
    ((warning, count),) = tokenmill.convert(pa.Table.from_pylist(data).to_pylist()).summary["warnings"].items()
    assert "a null parameter" in warning and count == 2


@pytest.mark.parametrize("count", [20, 30, 50])
def test_a_parquet_footer_whose_counts_disagree_is_refused(count):
    pq.write_table(pa.table({"text": ["a"] * 50}), "a.parquet", row_group_size=30)
    content = Path("a.parquet").read_bytes()
    # In Thrift, this is the field after the last, as an i64 in zigzag form.
    before, field, after = content.rpartition(bytes([0x16, 2 * count]))
    Path("a.parquet").write_bytes(before + bytes([field[0], field[1] - 2]) + after)
    footer = pq.read_metadata("a.parquet")
    assert footer.num_rows != footer.row_group(0).num_rows + footer.row_group(1).num_rows
    with pytest.raises(tokenmill.Error, match=r"a\.parquet.*row groups do not add up"):
        tokenmill.convert("a.parquet")


def test_a_bad_listed_row_is_named_by_its_place_in_its_file():
    pq.write_table(pa.table({"text": ["a"] * 200}), "a.parquet")
    pq.write_table(pa.table({"text": ["b"] * 70 + [None]}), "b.parquet", row_group_size=20)
    with pytest.raises(tokenmill.Error, match=r"b\.parquet, row 71"):
        tokenmill.convert("*.parquet", indices=[3, 205, 270])


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_table_that_pandas_has_saved_as_one_object_is_named_so(orient):
    pd.DataFrame({"prompt": ["a", "b"], "completion": ["c", "d"]}).to_json("a.json", orient=orient)
    with pytest.raises(tokenmill.Error, match='orient="records"'):
        tokenmill.convert("a.json")


@pytest.mark.parametrize(
    ("key", "others", "content"),
    [
        ("data", {"version": "1"}, [{"question": "a", "answer": "b"}] * 2),
        ("instances", {"type": "text_only"}, [{"text": "a document"}]),
        ("train", {"test": []}, PAIRS),
        ("records", {}, [{"q": "a", "r": "b"}] * 2),
        ("data", {"schema": {"pandas_version": "1.4.0"}}, PAIRS),
    ],
)
def test_rows_within_one_object_are_not_taken_for_one_row(key, others, content):
    Path("a.json").write_text(json.dumps(others | {key: content}, indent=1))
    with pytest.raises(tokenmill.Error, match=f"one object with its rows under `{key}`"):
        tokenmill.convert("a.json")


def test_a_lone_row_may_have_a_list_of_objects_and_an_id_over_64_bits():
    row = {"code": "def add(a, b): ...", "id": 2**64, "examples": [{"input": 1, "output": 2}]}
    assert tokenmill.convert([row]).table["text"].to_pylist() == [row["code"]]
    for row in ({"question": "?", "answer": 2**64}, chat("?", 2**64), {"prompt": "?", "responses": ["a", 2**64]}):
        with pytest.raises(tokenmill.Error, match="found a number"):
            tokenmill.convert([row])


def test_nothing_from_the_data_acts_on_a_terminal(cli, model):
    evil = "\x1b[2J\x9b2J\u202e\u2066\r"
    Path("bad.jsonl").write_text(json.dumps({evil: 1, "b": 2}))
    Path("good.jsonl").write_text(json.dumps({"text": evil, evil: 1}))
    for done in [
        cli("inspect", "bad.jsonl", code=1),
        cli("inspect", "good.jsonl"),
        cli("preview", "good.jsonl", "--model", model),
        cli("convert", "good.jsonl", "--out", "out.jsonl"),
        shown := cli("preview", "good.jsonl", "--model", model, "--json"),
    ]:
        assert not set("\x1b\x9b\u202e\u2066") & set(done.stdout + done.stderr)
    assert json.loads(shown.stdout)["rows"][0]["texts"][0]["text"] == evil


def test_a_filter_finds_a_number_in_a_column_of_f32():
    table = pa.table({"text": ["a", "b"], "share": pa.array([0.5, 0.7], pa.float32())})
    expected = table.to_pandas().query("share == 0.7").index.tolist()
    assert tokenmill.convert(table, where={"share": 0.7}).table["row"].to_pylist() == expected == [1]
    wide = pa.table({"text": ["a", "b"], "id": [123456789.0, 123456792.0]})
    assert tokenmill.convert(wide, where={"id": 123456789}).table["row"].to_pylist() == [0]


def test_a_split_of_rows_in_memory_is_noted():
    for split, is_noted in [("test", True), ("train[:1]", False), (None, False)]:
        assert ("no split" in str(tokenmill.convert([{"text": "t"}], split=split))) == is_noted


def test_a_later_file_is_checked_as_it_would_be_alone():
    def judged(preferences):
        return datasets.Dataset.from_dict(
            {"instruction": ["q"] * 2, "output_1": ["a"] * 2, "output_2": ["b"] * 2, "preference": preferences}
        )

    text, binary = (datasets.Dataset.from_dict({"text": [value]}) for value in ("a", b"b"))
    for first, later, cause in [
        (text, binary, "holds bytes"),
        (judged([1, 2]), judged([1, 2]).class_encode_column("preference"), "indices of its classes"),
    ]:
        first.to_parquet("first.parquet")
        later.to_parquet("later.parquet")
        later.save_to_disk("later")
        for name in ("later.parquet", "later"):
            with pytest.raises(tokenmill.Error, match=f"^{name}.*{cause}"):
                tokenmill.convert(["first.parquet", name])
            assert tokenmill.convert(["first.parquet", name], limit=1).summary["rows_written"] == 1


def test_a_class_is_looked_up_in_each_file():
    for file, names in [("first.parquet", ["code", "math"]), ("later.parquet", ["math", "poem"])]:
        datasets.Dataset.from_dict({"text": names, "topic": names}).class_encode_column("topic").to_parquet(file)
    for topic, count in [("math", 2), ("poem", 1)]:
        found = tokenmill.convert(["first.parquet", "later.parquet"], where={"topic": topic})
        assert found.table["text"].to_pylist() == [topic] * count


def test_what_lies_above_a_later_files_header_is_named():
    Path("a.csv").write_text("prompt,completion\nq,a\n")
    Path("b.csv").write_text("x,y\nz,w\nprompt,completion\nq,a\n")
    [note] = tokenmill.convert("b.csv").summary["notes"]
    assert "rows were left out" in note and tokenmill.convert(["a.csv", "b.csv"]).summary["notes"] == [note]


def test_a_glob_names_the_archives_that_it_matches():
    write_rows("a.jsonl", [{"text": "a"}])
    Path("b.jsonl.xz").touch()
    assert "archives are not read, so unpack any that hold rows: `b.jsonl.xz`" in str(tokenmill.convert("*.jsonl*"))


def test_a_kept_column_that_a_later_file_spells_otherwise_is_named():
    files = [write_rows("a.jsonl", [{"text": "a", "id": 1}] * 100), write_rows("b.jsonl", [{"text": "b", "ID": 2}])]
    assert "`ID` is spelled otherwise, and was not kept" in str(tokenmill.convert(files, keep="id"))
    assert "not kept" not in str(tokenmill.convert(files, keep="id,ID"))
