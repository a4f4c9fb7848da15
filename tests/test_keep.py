"""A kept value is unchanged, or the job stops and names its column."""

import datetime
import decimal
import json
import math
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from binary import read_rows, write_rows
from helpers import assistant, user

import tokenmill

TYPED = pa.table(
    {
        "text": ["a", "b", "c"],
        "took": [datetime.timedelta(seconds=5), None, datetime.timedelta(days=1)],
        "bytes": [b"\xff", b"", None],
        "price": [decimal.Decimal("1.10"), None, decimal.Decimal("-0.01")],
        "huge": pa.array([2**64 - 1, 0, 1], pa.uint64()),
        "counts": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        "nested": [{"x": None, "y": [1.5]}, {"x": 1, "y": []}, None],
    }
)


def parquet(name, **columns):
    pq.write_table(pa.table(columns), name)
    return name


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 2]])
def test_a_tables_types_and_values_are_kept(order):
    pq.write_table(TYPED, "a.parquet", row_group_size=2)
    source = pq.read_table("a.parquet").take(order)
    tokenmill.convert("a.parquet", keep=TYPED.column_names[1:], indices=order, out="out.parquet")
    found = pq.read_table("out.parquet").drop_columns("row")
    assert found.schema.types == source.schema.types and found.to_pylist() == source.to_pylist()


def test_a_folder_with_a_map_opens():
    tokenmill.convert(TYPED, keep="counts,took", out="out")
    assert list(datasets.load_from_disk("out")["counts"]) == [[{"key": "k", "value": 1}], [], None]


@pytest.mark.parametrize("out", [None, "out.parquet"])
def test_a_mix_keeps_a_tables_types_and_values(out):
    mixed = tokenmill.mix([TYPED, [{"text": "d"}]], keep=TYPED.column_names[1:], rows=400, out=out).table
    expected = {row["text"]: row for row in TYPED.to_pylist()} | {
        "d": dict.fromkeys(TYPED.column_names) | {"text": "d"}
    }
    found = mixed.select(TYPED.column_names)
    assert found.schema.types == TYPED.schema.types
    assert found.to_pylist() == [expected[text] for text in found["text"].to_pylist()] and len(found) == 400


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_a_mix_keeps_numbers_that_json_has_no_form_for(out):
    rows = [{"text": "a", "n": 10**30 + 1, "x": math.inf}, {"text": "b", "n": 1, "x": 0.5}]
    tokenmill.mix([write_rows("a.jsonl", rows)], keep="n,x", out=out)
    found = (
        read_rows(out) if out.endswith("jsonl") else tokenmill.convert(out, keep="n,x").to_pandas().to_dict("records")
    )
    assert {(row["text"], row["n"], row["x"]) for row in found} == {tuple(row.values()) for row in rows}


def test_a_mix_keeps_class_names_that_agree_and_refuses_others():
    def classes(*names):
        features = datasets.Features({"text": datasets.Value("string"), "topic": datasets.ClassLabel(names=[*names])})
        return datasets.Dataset.from_dict({"text": ["a"], "topic": [0]}, features)

    mixed = tokenmill.mix([classes("x", "y"), classes("x", "y")], keep="topic").to_dataset()
    assert mixed.features["topic"].names == ["x", "y"]
    with pytest.raises(tokenmill.Error, match="`topic` cannot be kept"):
        tokenmill.mix([classes("x", "y"), classes("y", "x")], keep="topic")


def categories(first):
    """With the keys of one byte that pandas gives them."""
    names = pa.array(pd.Categorical([f"c{first + row % 100}" for row in range(300)], ordered=True))
    flags = pa.array(pd.Categorical([True, False, None] * 100))
    return pa.table({"text": names, "name": names, "flag": flags, "names": pa.ListArray.from_arrays(range(301), names)})


@pytest.mark.parametrize("out", [None, "out.parquet", "out"])
@pytest.mark.parametrize("is_in_memory", [True, False])
@pytest.mark.parametrize("job", ["convert", "sample", "mix"])
def test_categories_are_kept_as_their_values(job, is_in_memory, out):
    tables = [categories(0), categories(100)]
    data = pa.concat_tables(tables)
    expected = data.to_pylist()
    if not is_in_memory:
        for number, table in enumerate(tables):
            pq.write_table(table, f"{number}.parquet", row_group_size=200)
        data = "[01].parquet"
    options = {"keep": "name,flag,names", "out": out} | ({"sample": 500} if job == "sample" else {})
    result = (tokenmill.mix if job == "mix" else tokenmill.convert)(data, **options)
    found = datasets.load_from_disk(out) if out == "out" else result.to_dataset()
    assert len(found) == options.get("sample", 600)
    assert found.select_columns(tables[0].column_names).to_list() == [expected[row] for row in found["row"]]


@pytest.mark.parametrize("out", ["out.parquet", "out"])
def test_a_type_that_the_format_lacks_is_refused_by_its_column(out):
    table = pa.table({"text": ["a"], "spans": [[pa.MonthDayNano([1, 2, 3])]]})
    with pytest.raises(tokenmill.UsageError, match="`spans` has the type Interval"):
        tokenmill.convert(table, keep="spans", out=out)


def test_times_in_seconds_are_times_in_parquet():
    moment = datetime.datetime(2024, 5, 6, 7, 8, 9)
    table = pa.table(
        {
            "text": ["a"],
            "at": pa.array([moment], pa.timestamp("s", "UTC")),
            "clock": pa.array([moment.time()], pa.time32("s")),
            "day": pa.array([moment.date()], pa.date64()),
            "round": pa.array([moment], pa.timestamp("s")).dictionary_encode(),
            "log": pa.array([[{"at": moment}]], pa.list_(pa.struct({"at": pa.timestamp("s")}))),
        }
    )
    found = tokenmill.convert(table, keep=table.column_names[1:], out="out.parquet").table
    assert found.drop_columns("row").to_pylist() == table.to_pylist()


def test_a_folder_with_an_extension_type_opens():
    identifier = pa.array([b"0123456789abcdef"], pa.uuid())
    table = pa.table({"text": ["a"], "id": identifier, "within": pa.StructArray.from_arrays([identifier], ["id"])})
    tokenmill.convert(table, keep="id,within", out="out")
    [row] = datasets.load_from_disk("out")
    assert row["id"] == row["within"]["id"] == b"0123456789abcdef"


def test_a_dataset_in_memory_has_the_stand_ins_of_a_folder():
    identifiers = pa.array([b"0123456789abcdef"] * 3, pa.uuid())
    within = pa.StructArray.from_arrays([identifiers, TYPED["counts"].chunk(0)], ["id", "counts"])
    table = TYPED.append_column("within", pa.ListArray.from_arrays([0, 2, 2, 3], within))
    tokenmill.convert(table, keep="counts,within", out="out")
    assert tokenmill.convert(table, keep="counts,within").to_dataset()[:] == datasets.load_from_disk("out")[:]


def test_a_frame_has_whole_integers_beside_a_null():
    table = pa.table({"text": ["a", "b"], "id": [2**60 + 1, None], "size": pa.array([None, 2**64 - 1], pa.uint64())})
    frame = tokenmill.convert(table, keep="id,size").to_pandas()
    assert (frame["id"][0], frame["size"][1]) == (2**60 + 1, 2**64 - 1) and frame["id"].dtype == "Int64"


def test_a_stream_keeps_its_types_and_class_names():
    columns = {"text": ["a", "b", "c"], "topic": ["x", "y", "x"], "day": [datetime.date(2024, 1, 2)] * 3}
    dataset = datasets.Dataset.from_dict(columns | {"x": [math.nan] * 3}).class_encode_column("topic")
    stream = dataset.to_iterable_dataset().filter(lambda row: row["text"] != "a")
    found = tokenmill.convert(stream, keep="topic,day,x").to_dataset().remove_columns("row")
    assert found.features == dataset.features and repr(found.to_list()) == repr(list(stream))


def test_a_stream_gives_the_rows_that_iterating_it_gives():
    stream = datasets.Dataset.from_dict({"text": list("abcdef"), "tag": [None, "x"] * 3}).to_iterable_dataset()
    shuffled = stream.shuffle(seed=1)
    shuffled.set_epoch(3)
    widened = stream.map(lambda row: {"more": 1}, features=stream.features)
    for rows in (stream.filter(lambda row: True), shuffled, widened):
        assert tokenmill.convert(rows, keep="all").table.drop_columns(["row", "source_text"]).to_pylist() == list(rows)


def test_a_missing_value_of_pandas_is_a_null():
    columns = {"text": ["a", "b"], "id": pd.Series([1, None], dtype="Int64")}
    assert tokenmill.convert(columns, keep="id").table["id"].to_pylist() == [1, None]


def test_a_value_that_json_cannot_hold_is_named_by_its_row_and_column():
    with pytest.raises(tokenmill.UsageError, match="row 1, column `day`: a date"):
        tokenmill.convert([{"text": "a"}, {"text": "b", "day": [datetime.date(2024, 1, 2)]}])


def test_files_of_different_types_are_widened_or_refused():
    first = parquet(
        "a.parquet", text=["a"], v=[1], s=[{"x": 1}], n=[2**60 + 1], e=[None], t=[datetime.date(2024, 1, 2)]
    )
    second = parquet("b.parquet", text=["b"], v=[1.5], s=[{"y": "k"}], n=[0.5], e=[b"x"], t=["later"])
    found = tokenmill.convert([first, second], keep="v,s,n,e").table.to_pydict()
    assert found["v"] == [1, 1.5] and found["e"] == [None, b"x"]
    assert [list(map(json.loads, found[name])) for name in "sn"] == [[{"x": 1}, {"y": "k"}], [2**60 + 1, 0.5]]
    with pytest.raises(tokenmill.Error, match="`t` cannot be kept"):
        tokenmill.convert([first, second], keep="all")


@pytest.mark.parametrize("suffix", ["", ".parquet"])
def test_the_names_of_classes_are_kept(suffix):
    def classes(path, names):
        features = datasets.Features({"text": datasets.Value("string"), "row": datasets.ClassLabel(names=names)})
        dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "row": [1, 0]}, features)
        (dataset.to_parquet if suffix else dataset.save_to_disk)(path + suffix)
        return path + suffix

    for shard in ("1/2", "2/2"):
        tokenmill.convert(classes("a", ["no", "yes"]), keep="row", sample=2, shard=shard, out=f"out{suffix}")
    tokenmill.merge(f"out{suffix}", out=f"merged{suffix}")
    found = (
        datasets.Dataset.from_parquet("merged.parquet", cache_dir="cache")
        if suffix
        else datasets.load_from_disk("merged")
    )
    assert found.features["source_row"].names == ["no", "yes"]
    with pytest.raises(tokenmill.Error, match="`row` cannot be kept"):
        tokenmill.convert([f"a{suffix}", classes("b", ["yes", "no"])], keep="row")


def test_json_as_python_writes_it_is_read_and_kept():
    data = [
        {"text": "NaN", "score": math.nan, "id": 10**29 + 1, "title": "\ud83d", "more": {"x": [-math.inf, None]}},
        {"text": "b", "score": 1.5, "id": 2, "title": "t", "more": None},
    ]
    Path("a.json").write_text(json.dumps(data, indent=1))
    for source in (write_rows("a.jsonl", data), "a.json"):
        tokenmill.convert(source, keep="score,id,title,more", indices=[1, 0], out="out.jsonl", overwrite=True)
        assert json.dumps(read_rows("out.jsonl")) == json.dumps([{"row": row} | data[row] for row in (1, 0)])
    table = tokenmill.convert("a.jsonl", keep="score,id").table
    assert math.isnan(table["score"][0].as_py()) and table["id"].to_pylist() == [str(10**29 + 1), "2"]
    with pytest.raises(tokenmill.Error, match="line 1: field `title`: it has half of a surrogate pair"):
        tokenmill.convert("a.jsonl", column={"text": "title"})


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet", "out"])
def test_an_integer_over_64_bits_stays_exact(out):
    big = [2**64, 2**64 + 1, -(2**63) - 1, 10**50 + 1]
    function = {"name": "add", "arguments": {"terms": big, "scale": 6e23, "as_text": str(big)}}
    row = {"messages": [user("Add."), assistant("", tool_calls=[{"type": "function", "function": function}])]}
    source = write_rows("a.jsonl", [row | {"id": number} for number in big])
    tokenmill.convert(source, keep="id", out=out)
    for rule in ({"where": {"id": str(big[1])}}, {"where": {"id": str(big[3])}}):
        tokenmill.convert(out, keep="id", out="back.jsonl", overwrite=True, **rule)
        (found,) = read_rows("back.jsonl")
        assert (found["messages"], str(found["id"])) == (row["messages"], rule["where"]["id"])


@pytest.mark.parametrize("values", [["u", "v"], [True, False], [["u"], []], [{"a": 1}, {"a": 2}]])
@pytest.mark.parametrize("missing", range(3))
def test_a_nan_among_values_that_are_no_numbers_is_a_null_as_in_pandas(values, missing):
    column = pd.Series([*values[:missing], math.nan, *values[missing:]], dtype=object)
    records = pd.DataFrame({"text": list("abc"), "extra": column}).to_dict("records")
    assert tokenmill.dedup(records).table["extra"].combine_chunks() == pa.array(column)


@pytest.mark.parametrize("out", ["out.parquet", "out"])
def test_a_nan_within_a_json_column_is_read_again_and_kept(out):
    data = [{"messages": [user("NaN"), assistant("a", name=math.nan)], "more": {"x": [math.nan, -math.inf], "y": "a"}}]
    tokenmill.dedup(data, out=out)
    assert tokenmill.convert(out).table == tokenmill.convert(data).table
    tokenmill.dedup(out, out="back.jsonl")
    (found,) = read_rows("back.jsonl")
    assert json.dumps({name: found[name] for name in data[0]}) == json.dumps(data[0])


@pytest.mark.parametrize(
    "times",
    [
        [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5, 6)],
        [datetime.datetime(2020, 1, 1), datetime.datetime.fromisoformat("2020-01-01T05:06+09:00")],
    ],
)
def test_times_of_different_kinds_in_a_frame_lose_nothing(times):
    frame = pd.DataFrame({"text": ["a", "b"], "time": pd.Series(times, dtype=object)})
    assert tokenmill.convert(frame, keep="time").to_pandas()["time"].tolist() == [time.isoformat() for time in times]


def test_a_tables_nan_is_not_made_null():
    source = parquet("a.parquet", text=["a"], x=[math.nan], y=[[{"z": math.inf}]])
    tokenmill.convert(source, keep="x,y", out="out.jsonl")
    assert json.dumps(read_rows("out.jsonl")) == json.dumps(
        [{"row": 0, "text": "a", "x": math.nan, "y": [{"z": math.inf}]}]
    )


def test_a_union_is_refused_by_parquet_by_name():
    either = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1]), pa.array(["a"])])
    with pytest.raises(tokenmill.UsageError, match="`either` has the type Union"):
        tokenmill.convert(pa.table({"text": ["a"], "either": either}), keep="all", out="out.parquet")


def test_an_empty_struct_is_refused_by_parquet_by_name():
    table = pa.table({"text": ["a"], "nothing": pa.array([[{}]], pa.list_(pa.struct([])))})
    with pytest.raises(tokenmill.UsageError, match="`nothing` has the type Struct"):
        tokenmill.convert(table, keep="all", out="out.parquet")


def test_results_are_merged_by_their_files():
    rows = write_rows("a.jsonl", [{"text": "a"}, {"text": "b"}])
    shards = [tokenmill.convert(rows, shard=shard, out="out.parquet") for shard in ("1/2", "2/2")]
    assert tokenmill.merge(shards, out="merged.parquet").table["text"].to_pylist() == ["a", "b"]
    with pytest.raises(tokenmill.UsageError, match="Give their jobs an `out`"):
        tokenmill.merge([tokenmill.convert(rows)], out="other.parquet")


def test_a_skipped_row_changes_no_type():
    source = write_rows("a.jsonl", [{"text": "first"}, {"text": 7}, {"text": "third"}])
    for result in (
        tokenmill.dedup(source, skip_bad_rows=True),
        tokenmill.convert(source, skip_bad_rows=True, keep="all"),
    ):
        assert result.table.columns[-1].to_pylist() == ["first", "third"]


def test_a_column_that_no_selected_row_has_is_kept_as_nulls():
    source = write_rows("a.jsonl", [{"text": "a", "early": 1}, *[{"text": "b"}] * 200, {"text": "c", "late": 2}])
    tokenmill.convert(source, split="train[1:2]", keep="early,late", out="out.parquet")
    assert pq.read_table("out.parquet").to_pylist() == [{"row": 1, "text": "b", "early": None, "late": None}]
    assert tokenmill.mix([source], split="train[1:2]", keep="late").table["late"].to_pylist() == [None]
    with pytest.raises(tokenmill.Error, match="there is no such column"):
        tokenmill.convert(source, keep="never")


def tool_with(schema):
    return {"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": schema}}}}


SPELLED_APART = [
    ({"default": None, "type": "string"},) * 2,
    ({"enum": [1, 2.5]},) * 2,
    ({"minimum": 1}, {"minimum": 0.5}),
    ({"a": "b", "c": "d"}, {"c": "d", "a": "b"}),
]


@pytest.mark.parametrize("job", [tokenmill.convert, tokenmill.dedup])
@pytest.mark.parametrize("objects", SPELLED_APART)
def test_what_a_template_writes_as_it_stands_keeps_its_spelling(job, objects):
    def row(question, given):
        call = {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": given}]}
        messages = [{"role": "user", "content": [{"type": "text", "text": question}]}, call]
        return {"messages": messages, "tools": [tool_with(given)], "chat_template_kwargs": {"style": given}}

    job(write_rows("a.jsonl", map(row, "pq", objects)), out="out.parquet")
    tokenmill.convert("out.parquet", out="back.jsonl")
    for found, given in zip(read_rows("back.jsonl"), objects, strict=True):
        arguments = found["messages"][1]["tool_calls"][0]["function"]["arguments"]
        written = [found["tools"], found["chat_template_kwargs"], arguments]
        assert json.dumps(written) == json.dumps([[tool_with(given)], {"style": given}, given])


def test_tools_that_a_struct_holds_exactly_stay_a_struct():
    rows = [{"messages": [user(text), assistant("a")], "tools": [tool_with({"type": text})]} for text in "pq"]
    tokenmill.convert(write_rows("a.jsonl", rows), out="out.parquet")
    assert pq.read_table("out.parquet")["tools"].to_pylist() == [row["tools"] for row in rows]


def test_metadata_that_looks_like_a_call_keeps_its_numbers():
    rows = [{"text": "t", "meta": {"name": "m", "parameters": {"temperature": value}}} for value in (1, 0.7)]
    tokenmill.convert(write_rows("a.jsonl", rows), keep="meta", out="out.parquet")
    assert pq.read_table("out.parquet")["meta"].to_pylist() == [row["meta"] for row in rows]
