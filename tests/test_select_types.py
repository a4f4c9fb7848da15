"""Conditions on columns whose values are not what they look like. pandas and `datasets` give the expected rows."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from helpers import chat, rows

import tokenmill


def picked(result):
    return result.table["row"].to_pylist()


@pytest.mark.parametrize(
    "condition", ["ok", "not ok", "ok and text", "row < 0 or (text and ok)", "1 if ok else 0", "ok|bool"]
)
@pytest.mark.parametrize("word", ["False", "FALSE", "0", "0.0", "NA"])
def test_text_that_spells_a_switch_is_not_taken_for_true(condition, word):
    with pytest.raises(tokenmill.Error, match=f"row 1.*the text .{word}. is taken for a condition"):
        tokenmill.select({"text": ["a", "b"], "ok": ["True", word]}, if_=condition)


def test_other_text_keeps_its_truth_and_or_still_gives_a_default():
    data = {"text": ["a", "b", "c"], "answer": ["x", "", "0"]}
    assert picked(tokenmill.select(data, if_="answer", limit=2)) == [0]
    assert picked(tokenmill.select(data, if_="(answer or 'none') != 'none'")) == [0, 2]


def test_a_csv_column_of_switches_may_have_a_missing_value():
    Path("rows.csv").write_text("text,ok\na,TRUE\nb,FALSE\nc,NA\n")
    expected = pd.read_csv("rows.csv").query("ok == True").index.tolist()
    for condition in ("ok == true", "ok == 'True'", "ok in ['TRUE']"):
        assert picked(tokenmill.select("rows.csv", if_=condition)) == expected
        assert (
            picked(
                tokenmill.select({"text": ["a", "b"], "ok": ["True", "False"]}, if_=condition.replace("TRUE", "True"))
            )
            == expected
        )
    assert picked(tokenmill.select("rows.csv", if_="ok", skip_bad_rows=True)) == expected


@pytest.mark.parametrize("out", ["scores.csv", "scores.parquet"])
def test_the_sources_column_comes_before_a_copy_that_a_result_has_kept(model, out):
    Path("rows.csv").write_text("text,ok,group\na b,True,-a\nc d,False,b\ne f,True,b\n")
    tokenmill.logprobs("rows.csv", model, keep=["ok", "group"], out=out)
    assert picked(tokenmill.select("rows.csv", out, if_="ok and group != '-a'")) == [2]


@pytest.mark.parametrize(
    "condition", ["label != 'toxic'", "'safe' == label", "label in ['safe', 'other']", "label not in ('toxic',)"]
)
def test_a_class_is_compared_by_its_name(condition):
    data = datasets.Dataset.from_dict({"text": ["toxic", "a", "b"], "label": [0, 1, 1]})
    data.cast_column("label", datasets.ClassLabel(names=["safe", "toxic", "other"])).to_parquet("rows.parquet")
    assert picked(tokenmill.select("rows.parquet", if_=f"{condition} and text == 'toxic' and label == 0")) == [0]
    assert picked(tokenmill.select("rows.parquet", if_=condition)) == [0]
    with pytest.raises(tokenmill.UsageError, match='has no class "Toxic". It has `safe`'):
        tokenmill.select("rows.parquet", if_="label != 'Toxic'")


@pytest.mark.parametrize(
    "condition",
    [
        "'toxic' not in labels",
        "labels[-1] != 'toxic'",
        "labels == ['safe']",
        "meta.label < 'toxic'",
        "meta['label'] == 'safe'",
        "p.label != 'toxic'",
        "labels|last != 'toxic'",
        "'toxic' not in labels[1:]",
        "meta.get('label') != 'toxic'",
    ],
)
def test_so_is_a_class_in_a_list_a_struct_or_a_result(model, condition):
    classes = datasets.ClassLabel(names=["safe", "toxic"])
    features = {
        "text": datasets.Value("string"),
        "label": classes,
        "labels": datasets.List(classes),
        "meta": {"label": classes},
    }
    data = [{"text": "a b", "label": own[-1], "labels": own, "meta": {"label": own[-1]}} for own in ([0], [0, 1])]
    datasets.Dataset.from_list(data, datasets.Features(features)).to_parquet("rows.parquet")
    tokenmill.logprobs("rows.parquet", model, keep="label", out="p.parquet")
    assert picked(tokenmill.select("rows.parquet", {"p": "p.parquet"}, if_=condition)) == [0]
    assert picked(tokenmill.convert("rows.parquet", where={"labels": "toxic"})) == [1]


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
@pytest.mark.parametrize("time", ["2024-03-01", "2024-03-01 08:00", "2024-03-01 08:00:00", "2024-03-01T08:00:00"])
def test_a_time_is_compared_as_pandas_does(zone, time):
    times = ["2024-02-29 23:00", "2024-03-01 00:00", "2024-03-01 08:00", "2024-03-01 08:00:00.5"]
    frame = pd.DataFrame({"text": "t", "created": pd.to_datetime(times, format="ISO8601").tz_localize(zone)})
    frame.to_parquet("rows.parquet")
    for sign, method in {"<": "lt", "<=": "le", ">": "gt", "==": "eq", "!=": "ne"}.items():
        expected = frame.index[getattr(frame.created, method)(time)].tolist()
        assert picked(tokenmill.select("rows.parquet", if_=f"created {sign} '{time}'")) == expected
    equal = frame.index[frame.created == time].tolist()
    assert picked(tokenmill.convert("rows.parquet", where={"created": time})) == equal
    assert picked(tokenmill.select("rows.parquet", if_="created >= '2024-03' and '03-01' in created")) == [1, 2, 3]


def test_times_in_text_are_compared_as_moments_and_a_misspelled_one_is_refused():
    times = ["2024-11-03T01:30:00-04:00", "2024-11-03 01:00-05:00", "2024-11-03 06:30:00 UTC"]
    data = [{"text": "t", "meta": {"at": time}} for time in times]
    expected = [row for row, time in enumerate(times) if pd.Timestamp(time) >= pd.Timestamp("2024-11-03T06:00Z")]
    assert picked(tokenmill.select(data, if_="meta.at >= '2024-11-03T06:00Z'")) == expected == [1, 2]
    spans = {"text": ["a", "b"], "start": times[:2], "end": times[1::-1]}
    assert picked(tokenmill.select(spans, if_="start < end")) == [0]
    for text in ("03/01/2025", "March 2024"):
        with pytest.raises(tokenmill.Error, match=f"a time is compared with '{text}'"):
            tokenmill.select(data, if_=f"meta.at >= '{text}'")


def test_each_link_of_a_chain_is_a_comparison_of_its_own():
    data = {"text": ["a", "b", "c"], "n": [0, 1, 5]}
    assert picked(tokenmill.select(data, if_="0 < n < 10 / n")) == [1]
    with pytest.raises(tokenmill.Error, match="is compared with the number"):
        tokenmill.select(data, if_="n != '1' != 0")
    with pytest.raises(tokenmill.UsageError, match="a chain of comparisons within another"):
        tokenmill.select(data, if_="0 < (" * 30 + "n" + ") < 2" * 30)


def test_a_field_of_json_that_is_only_text_is_said_to_be_missing():
    data = [{"text": "t", "meta": json.dumps({"lang": lang})} for lang in ("en", "de")]
    assert "`meta` holds its JSON as text" in str(tokenmill.select(data, if_="meta.lang != 'de'"))
    assert tokenmill.select(data, if_="meta.startswith('{')").summary["notes"] == []
    pd.DataFrame(data).to_csv("rows.csv", index=False)
    assert picked(tokenmill.select("rows.csv", if_="meta.lang != 'de'")) == [0]
    assert "none of the first rows has `meta.tongue`" in str(tokenmill.select("rows.csv", if_="meta.tongue != 'de'"))


def test_a_kept_label_of_a_csv_file_is_still_converted():
    Path("rows.csv").write_text("prompt,completion,label\na,b,False\nc,d,True\n")
    for data, keep in (("rows.csv", "all"), (tokenmill.dedup("rows.csv"), "label")):
        labels = [row["label"] for row in rows(tokenmill.convert(data, keep=keep))]
        assert labels == pd.read_csv("rows.csv")["label"].tolist()


def test_a_shard_with_no_rows_says_so():
    data = [chat("q", "a"), chat("q", "b")]
    with pytest.raises(tokenmill.Error, match="no rows for shard 00003-of-00003"):
        tokenmill.dedup(data, shard="3/3")
    with pytest.raises(tokenmill.Error, match="no rows for shard 00002-of-00002"):
        tokenmill.select(data, by="row", highest=1, shard="2/2")


def test_files_that_number_their_classes_differently_are_not_read_by_the_first_ones_names(small):
    for number, names in enumerate([["neg", "pos"], ["neg", "pos", "other"], ["pos", "neg"]]):
        labelled = datasets.Dataset.from_dict(
            {"text": [f"a {name} text" for name in names], "label": range(len(names))}
        )
        labelled.cast_column("label", datasets.ClassLabel(names=names)).to_parquet(f"{number}.parquet")
    assert picked(tokenmill.select("*.parquet", if_="label == 'pos'", keep="text", limit=5)) == [1, 3]
    refusal = r"2\.parquet: `label` has the classes `pos`, `neg` here, and `neg`, `pos` in the first file"
    for selection in [{}, {"split": "train[5:]"}, {"indices": [6, 0]}]:
        with pytest.raises(tokenmill.Error, match=refusal):
            tokenmill.select("*.parquet", if_="label == 'pos'", keep="text", **selection)
        with pytest.raises(tokenmill.Error, match=refusal):
            tokenmill.logprobs("*.parquet", small("qwen3"), group_by="label", **selection)
