"""`select` with expressions and several results. NumPy and plain Python give the expected rows."""

import copy
import csv
import json
from pathlib import Path

import checkpoints
import jinja2
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from binary import read_rows, write_rows
from checkpoints import PAIRS
from helpers import assistant, chat, reasons, rows, user

import tokenmill


def picked(result):
    return result.table["row"].to_pylist()


def test_results_are_joined_and_a_row_that_one_lacks_is_listed(small, model, pairs, cli):
    ches = tokenmill.similarity(PAIRS, model, out="ches.parquet")
    policy = tokenmill.logprobs(PAIRS, model, out="policy.jsonl")
    base = tokenmill.logprobs(PAIRS, small("qwen3"), out="base.csv", indices=range(19, 0, -1))
    similar = np.array(tokenmill.similarity(PAIRS, model).table["ln_ches"])
    gain = np.subtract(*(tokenmill.logprobs(PAIRS, m).table["logprobs"].to_pylist() for m in (model, small("qwen3"))))
    condition = "policy.logprobs[0] - base.logprobs[0] > policy.logprobs[1] - base.logprobs[1]"
    condition += " and ln_ches <= quantile('ln_ches', 0.8) and chosen|length > 20"
    passes = (gain[:, 0] > gain[:, 1]) & (similar <= np.quantile(similar, 0.8))
    expected = [row for row in range(1, 20) if passes[row] and len(pairs[row]["chosen"]) > 20]
    scores = ["--scores", ches.path, "--scores", f"policy={policy.path}", "--scores", f"base={base.path}"]
    summary = json.loads(
        cli("select", PAIRS, *scores, "--if", condition, "--with-scores", "-o", "o.jsonl", "--json").stdout
    )
    found = read_rows("o.jsonl")
    assert [row["row"] for row in found] == expected and [row["ln_ches"] for row in found] == list(similar[expected])
    assert {"policy_logprobs", "base_logprobs", "prompt"} <= found[0].keys()
    assert (summary["rows_read"], summary["rows_written"]) == (20, len(expected))
    with open("o.jsonl.dropped.csv") as file:
        dropped = list(csv.DictReader(file))
    assert dropped[0] == {"row": "0", "reason": "not in the scores", "detail": "base.csv"}
    assert sorted([int(row["row"]) for row in dropped] + expected) == list(range(20))


def test_an_unknown_or_ambiguous_name_is_refused_with_the_known_ones(model, pairs):
    result = tokenmill.logprobs(pairs, model)
    for scores, expression, message in [
        (result, "perplexity < 3", "no column `perplexity`.*`perplexities`.*`chosen`"),
        ({"own": result}, "false and own.logprob", "no column `own.logprob`.*`own.logprobs`"),
        ([result, result], "logprobs[0] < 0", "several results have `logprobs`"),
        (result, "quantile('nothing', 0.5)", "no column `nothing`"),
        (result, "logprobs[0] <", "unexpected end"),
    ]:
        with pytest.raises(tokenmill.UsageError, match=message):
            tokenmill.select(pairs, scores, if_=expression)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_a_condition_needs_no_scores_and_a_null_passes_no_comparison(suffix):
    data = [{"text": "a", "stars": 10}, {"text": "b", "stars": None}, {"text": "c", "stars": 2}]
    write_rows("data.jsonl", data)
    with open("data.csv", "w") as file:
        file.write("\ufefftext,Stars\r\na,10\r\nb,\r\nc,2\r\n")
    for condition, expected in [
        ("stars < 3", [2]),
        ("3 < stars", [0]),
        ("stars is none", [1]),
        ("text >= 'b'", [1, 2]),
    ]:
        assert picked(tokenmill.select(f"data{suffix}", if_=condition)) == expected
    assert "null" in reasons(tokenmill.select(f"data{suffix}", if_="stars < 3"))[1]
    assert picked(tokenmill.select(f"data{suffix}", by="-stars", lowest=1)) == [0]


@pytest.mark.parametrize(
    "condition",
    [
        "text[:1] != 'b'",
        "text[-2:] == 'cd'",
        "text[ : : -1] == 'dcb'",
        "text[:][1:2] == ':'",
        "ratings[start:] | sum > 8",
        "ratings[ratings[:1] | sum :: 2] | length == 2 and text",
        "{'a:': 1, 'bc': 2}[{'key': text[:2]}['key']] == 2",
    ],
)
def test_a_column_that_is_only_sliced_is_read(condition):
    data = [{"text": "a:", "ratings": [3, 2, 3, 4], "start": 2}, {"text": "bcd", "ratings": [0, 0, 0, 9], "start": 1}]
    holds = jinja2.Environment().compile_expression(condition)
    expected = [index for index, row in enumerate(data) if holds(**row)]
    assert len(expected) == 1 and picked(tokenmill.select(data, if_=condition)) == expected


def test_an_expression_that_cannot_be_right_stops_at_its_row():
    write_rows("data.jsonl", [{"text": "a", "ratings": [1, 2], "stars": "4"}])
    for condition, cause in [
        ("ratings > 1", "a list"),
        ("stars > 1", "text"),
        ("range(99999)|batch(1)|map('first')|map('string')|join * 9999", ""),
    ]:
        with pytest.raises(tokenmill.Error, match=f"data.jsonl, line 1: .*{cause}"):
            tokenmill.select("data.jsonl", if_=condition)


def test_a_column_that_the_first_rows_lack_is_known():
    assert picked(tokenmill.select([{"text": "a"}] * 150 + [{"text": "b", "late": True}], if_="late")) == [150]


def test_labels_are_columns(small, pairs):
    data = [{"messages": [user(pair["prompt"]), assistant(pair["chosen"])]} for pair in pairs]
    result = tokenmill.score(data, small(labels=3))
    second = np.array(result.table["scores"].to_pylist())[:, 0, 1]
    assert picked(tokenmill.select(data, result, by="LABEL_1", highest=3)) == sorted(np.argsort(second)[-3:])
    above = tokenmill.select(data, result, if_="LABEL_1 > quantile('LABEL_1', 0.25)")
    assert picked(above) == list(np.flatnonzero(second > np.quantile(second, 0.25)))
    with pytest.raises(tokenmill.UsageError, match="`LABEL_0`, `LABEL_1`"):
        tokenmill.select(data, result, highest=3)


@pytest.mark.parametrize("lower_is_better", [False, True])
def test_the_best_of_n_becomes_messages(model, pairs, lower_is_better):
    data = [{"prompt": pair["prompt"], "responses": [pair["chosen"], "No.", pair["rejected"]]} for pair in pairs]
    scores = tokenmill.logprobs(data, model)
    values = np.array(scores.table["perplexities"].to_pylist())
    best = values.argmin(1) if lower_is_better else values.argmax(1)
    options = {"by": "perplexities", "responses": "best", "lower_is_better": lower_is_better, "with_scores": True}
    found = rows(tokenmill.select(data, scores, **options))
    assert [row["messages"] for row in found] == [
        [user(row["prompt"]), assistant(row["responses"][index])] for row, index in zip(data, best, strict=True)
    ]
    assert [row["perplexities"] for row in found] == list(values[range(20), best])


def test_swapped_pairs_are_marked_or_dropped_and_their_scores_follow(model, pairs):
    scores = tokenmill.logprobs(pairs, model)
    values = scores.table["logprobs"].to_pylist()
    swapped = [rejected > chosen for chosen, rejected in values]
    assert 0 < sum(swapped) < 20
    found = rows(tokenmill.select(pairs, scores, by="logprobs", with_scores=True))
    assert [row["swapped"] for row in found] == swapped
    assert [row["chosen"] for row in found] == [
        [assistant(pair["rejected" if is_swapped else "chosen"])]
        for pair, is_swapped in zip(pairs, swapped, strict=True)
    ]
    assert [row["logprobs"] for row in found] == [sorted(own, reverse=True) for own in values]
    assert all(row["ref_chosen_logps"] > row["ref_rejected_logps"] for row in found)
    kept = tokenmill.select(pairs, scores, by="logprobs", drop_swapped=True)
    assert list(reasons(kept)) == list(np.flatnonzero(swapped))


@pytest.mark.parametrize("by", ["logprobs - token_counts", "logprobs + perplexities", "logprobs * 2", "-logprobs"])
@pytest.mark.parametrize("spelling", ["own.logprobs", "own['logprobs']"])
def test_arithmetic_on_lists_is_done_for_each_response(model, pairs, by, spelling):
    scores = tokenmill.logprobs(pairs, model)
    values = eval(by, {name: np.array(column) for name, column in scores.table.to_pydict().items()})
    found = tokenmill.select(pairs, {"own": scores}, by=by.replace("logprobs", spelling))
    assert found.table["swapped"].to_pylist() == list(values[:, 1] > values[:, 0])


def test_only_plain_arithmetic_is_done_for_each_response():
    answers = {"prompt": "?", "responses": ["a", "b"]}
    data = [answers | {"help": [1, 3], "safe": [5, 1]}, answers | {"help": [1, None], "safe": [0, 0]}]
    found = tokenmill.select(data, by="(help + safe) / 2", responses="best")
    assert [row["messages"][1]["content"] for row in rows(found)] == ["a"] and "null" in reasons(found)[1]
    assert "null" in reasons(tokenmill.select(data, by="help"))[1]
    assert picked(tokenmill.select(data, by="(help + safe)|length", min=4)) == [0, 1]
    assert picked(tokenmill.select(data, by="safe.0 - safe.1", min=4)) == [0]
    with pytest.raises(tokenmill.Error, match="differ in length"):
        tokenmill.select([data[0] | {"safe": [1, 2, 3]}], by="help - safe")


def test_integers_over_64_bits_are_ranked_and_compared():
    data = [{"text": "a", "id": number} for number in (2**64 + 1, 10**50, 5)]
    assert picked(tokenmill.select(data, by="id", highest=1)) == [1]
    assert picked(tokenmill.select(data, if_="id > 10")) == [0, 1]
    assert picked(tokenmill.select(data, if_=f"id == {2**64 + 1}")) == [0]


def test_the_best_response_is_what_a_later_job_reads_whatever_is_kept():
    data = [{"prompt": "?", "chosen": "bad", "rejected": "good", "reward": [1, 9]}]
    best = tokenmill.select(data, by="reward", responses="best", keep="all", out="best.jsonl")
    assert rows(tokenmill.convert(best), "row") == [{"messages": [user("?"), assistant("good")]}]
    assert read_rows("best.jsonl")[0]["source_chosen"] == "bad"


def test_a_kept_column_that_a_later_job_would_read_is_named():
    data = [{"prompt": "?", "history": [["Hi", "Hello"]], "chosen": "a", "rejected": "b", "reward": [1, 9]}]
    for job in (tokenmill.convert, lambda data, keep: tokenmill.select(data, by="reward", keep=keep)):
        assert any("carries `history` along" in note for note in job(data, keep="all").summary["notes"])
        assert not any("A later job" in note for note in job(data, keep="reward").summary["notes"])


def test_a_lone_response_has_its_score_as_a_number_too(small):
    data = [{"prompt": "q", "responses": ["a", "b", "c"]}, {"prompt": "r", "responses": ["d"]}]
    scores = tokenmill.score(data, small(labels=1))
    best = tokenmill.select(data, scores, responses="best", with_scores=True)
    assert best.table["scores"].to_pylist() == list(map(max, scores.table["scores"].to_pylist()))


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_the_best_of_one_response_is_that_response(small, suffix):
    data = [{"prompt": "?", "responses": [text], "length": len(text)} for text in ("a", "bb")]
    scores = tokenmill.score(data, small(labels=1), out=f"scores{suffix}")
    best = tokenmill.select(data, scores, responses="best")
    assert best.table["messages"].to_pylist() == [[user("?"), assistant(text)] for text in ("a", "bb")]
    with pytest.raises(tokenmill.UsageError, match="has one for each row"):
        tokenmill.select(data, by="length", responses="best")


@pytest.mark.parametrize("column", ["reward", "reward_scores"])
def test_a_name_that_two_results_have_is_refused(column):
    data = [{"text": "a"}, {"text": "b"}]
    for name, values in {"a.jsonl": [1, 2], "b.jsonl": [2, 1]}.items():
        write_rows(name, [{"row": row, column: value} for row, value in enumerate(values)])
    assert tokenmill.select(data, "b.jsonl", by="reward", highest=1).table["text"].to_pylist() == ["a"]
    with pytest.raises(tokenmill.UsageError, match=f"several results have `{column}`"):
        tokenmill.select(data, ["a.jsonl", "b.jsonl"], by="reward", highest=1)


def test_a_row_with_more_scores_than_responses_is_listed_wherever_its_best_is():
    data = [{"prompt": "?", "chosen": "a", "rejected": "b", "reward": reward} for reward in ([1, 9], [1, 9, 5])]
    assert reasons(tokenmill.select(data, by="reward")) == {1: "more scores than responses"}


def test_the_scores_that_are_written_keep_their_types(model, pairs):
    scores = tokenmill.logprobs(pairs, model, per_token=True, top_k=3)
    found = tokenmill.select(pairs, scores, if_="row < 5", with_scores=True).table
    assert found.select(scores.table.column_names).to_pylist() == scores.table[:5].to_pylist()
    assert [found[name].type for name in scores.table.column_names] == scores.table.schema.types


def test_the_shards_list_every_row_once(pairs):
    for shard in ("1/3", "2/3", "3/3"):
        tokenmill.select(PAIRS, by="chosen|length", highest=7, shard=shard, out="out.jsonl")
    merged = tokenmill.merge("out.jsonl", out="merged.jsonl")
    assert sorted([row["row"] for row in read_rows("merged.jsonl")] + list(reasons(merged))) == list(range(20))


def test_shards_as_scores_are_sent_to_merge(model):
    first, second = (tokenmill.logprobs(PAIRS, model, shard=f"{index}/2", out="s.parquet") for index in (1, 2))
    with pytest.raises(tokenmill.UsageError, match="different shards.*merge"):
        tokenmill.select(PAIRS, scores=[first, second], by="logprobs")
    assert len(tokenmill.select(PAIRS, scores={"a": first, "b": first}, by="a.logprobs").table) == 10


def test_a_sample_of_more_rows_than_there_are_says_so(pairs):
    assert "more rows than the 20" in str(tokenmill.convert(pairs, sample=21))
    assert "more rows" not in str(tokenmill.convert(pairs, sample=20))


def test_columns_that_a_result_has_kept_are_not_taken_for_its_own(model, pairs):
    data = [pair | {"span": [10, 20], "scores": [9, 1]} for pair in pairs]
    result = tokenmill.logprobs(data, model, keep="all")
    best = tokenmill.select(data, result, by="logprobs", responses="best", with_scores=True, keep="span")
    assert set(best.table["swapped"].to_pylist()) == {True, False}
    assert best.table["span"].to_pylist() == [[10, 20]] * len(data) and "chosen" not in best.table.column_names
    assert "The reward of each response" not in tokenmill.report(result, data=data).html


def test_scores_of_other_responses_are_refused(model, pairs):
    data = [pair | {"responses": ["a", "b"]} for pair in pairs]
    own = tokenmill.logprobs(data, model, layout="pair")
    reversed_sides = tokenmill.logprobs(data, model, layout="pair", column={"chosen": "rejected", "rejected": "chosen"})
    reordered = tokenmill.select(data, own, by="logprobs", with_scores=True)
    assert picked(tokenmill.select(data, own, by="logprobs", column={"chosen": "Chosen"})) == picked(reordered)
    for scores, options, cause in [
        (reordered, {"by": "logprobs"}, "has reordered its responses"),
        (own, {"by": "logprobs", "layout": "ranked"}, "made in the layout `pair`"),
        ({"a": own, "b": reversed_sides}, {"by": "b.logprobs"}, "other `column`"),
    ]:
        with pytest.raises(tokenmill.Error, match=cause):
            tokenmill.select(data, scores, **options)


def test_a_ray_stages_ids_are_not_taken_for_positions():
    def select(own_ids, scored_ids):
        scores = write_rows("scores.jsonl", [{"row": row, "scores": row, "dropped": None} for row in scored_ids])
        return tokenmill.select([{"row": row, "text": "a"} for row in own_ids], scores, highest=1)

    with_gap = [*range(150), *range(151, 201)]
    assert picked(select(range(200), range(200))) == picked(select(with_gap, range(200))) == [199]
    with pytest.raises(tokenmill.Error, match="joins by position"):
        select(with_gap, with_gap)


def test_responses_that_have_no_value_are_not_passed_over_unsaid():
    data = [{"prompt": "?", "responses": ["a", "b", "c"], "reward": reward} for reward in ([1, 9, 5], [1, 9])]
    [(warning, count)] = tokenmill.select(data, by="reward").summary["warnings"].items()
    assert "fewer values than the row has responses" in warning and count == 1


JUDGED = [
    {"prompt": "?", "response_0": "a", "response_1": "b", "better_response_id": 1},
    {"instruction": "?", "output_1": "a", "output_2": "b", "preference": 2},
    {"context": "?", "response1": "a", "response2": "b", "overall_preference": 2},
]


@pytest.mark.parametrize("row", JUDGED)
@pytest.mark.parametrize("by", ["[first, second]", "both"])
def test_a_verdict_leaves_the_order_of_the_sources_values_in_doubt(row, by):
    data = [row | {"first": 9, "second": 1, "both": [9, 1]}]
    with pytest.raises(tokenmill.UsageError, match="may have another order"):
        tokenmill.select(data, by=by)
    _, first, second, _ = row
    [found] = rows(tokenmill.select(data, by=by, column={"chosen": first, "rejected": second}))
    assert found["chosen"] == [assistant("a")]


def test_a_results_own_values_follow_a_verdict_and_those_that_it_kept_do_not(model):
    data = [JUDGED[0] | {"better_response_id": verdict, "both": [9, 1]} for verdict in (0, 1)]
    scores = tokenmill.logprobs(data, model, keep="both")
    best = assistant("ab"[np.argmax(scores.table["logprobs"][0].as_py())])
    assert [row["chosen"] for row in rows(tokenmill.select(data, scores, by="logprobs"))] == [[best]] * 2
    with pytest.raises(tokenmill.UsageError, match="`both` may have another order"):
        tokenmill.select(data, scores, by="logprobs + both")


def test_a_number_that_is_not_finite_counts_as_null():
    data = [{"text": "t", "x": value} for value in (1.0, float("nan"), float("inf"))]
    pd.DataFrame(data).to_csv("x.csv", index=False, na_rep="NaN")
    for source in (data, "x.csv"):
        assert reasons(tokenmill.select(source, if_="x > 0")).keys() == {1, 2}
    roots = tokenmill.select([{"text": "t", "x": x} for x in (-4.0, 4.0)], if_="x ** 0.5 > 0")
    assert picked(roots) == [1] and "is null" in reasons(roots)[0]


def test_a_null_item_passes_no_comparison():
    data = [{"text": "t", "votes": votes} for votes in ([4, None], [None, 1])]
    assert picked(tokenmill.select(data, if_="votes | select('gt', 2) | list")) == [0]
    assert picked(tokenmill.select(data, if_="votes | select('lt', 2) | list")) == [1]


@pytest.mark.parametrize("condition", ["meta.quality > 2", "meta['quality'] > 2", "2 < meta.votes[0]"])
def test_a_null_within_a_column_lists_its_row(condition):
    data = [{"text": "t", "meta": {"quality": value, "votes": [value]}} for value in (1, None, 3)]
    for table in (data, pa.Table.from_pylist(data)):
        result = tokenmill.select(table, if_=condition)
        assert picked(result) == [2] and "is null" in reasons(result)[1]


def test_a_field_that_no_row_has_is_named():
    data = [{"text": "t", "meta": {"quality": 1}}, {"text": "u", "meta": {"source": "web"}}]
    assert "none of the first rows has `meta.qualty`" in str(tokenmill.select(data, if_="meta.qualty != 1"))
    for condition in ("meta.quality != 1", "meta.get('x') != 1", "text.startswith('t')"):
        assert "none of the first rows" not in str(tokenmill.select(data, if_=condition))


@pytest.mark.parametrize("condition", ["meta.quality > 2", "meta['quality'] > 2"])
def test_a_null_in_another_field_hides_no_error(condition):
    with pytest.raises(tokenmill.Error, match="need a number"):
        tokenmill.select([{"text": "t", "meta": {"quality": "high", "other": None}}], if_=condition)


def test_kept_columns_of_a_side_are_named_where_sides_are_swapped():
    pair = {"prompt": "?", "chosen": "a", "rejected": "b", "score_chosen": 9.0, "score_rejected": 1.0}
    note = "`score_chosen`, `score_rejected` along as they are"
    assert note in str(tokenmill.select([pair | {"reward": [1, 9]}], by="reward", keep="all"))
    assert note not in str(tokenmill.select([pair | {"reward": [9, 1]}], by="reward", keep="all"))


def test_kept_lists_in_the_sources_order_of_responses_are_named():
    pair = {"prompt": "?", "chosen": "a", "rejected": "b", "tags": ["x", "y"], "vector": [1, 2, 3]}
    note = "carries `reward` along in the source's order"
    assert note in str(tokenmill.select([pair | {"reward": [1, 9]}], by="reward", keep="all"))
    assert note not in str(tokenmill.select([pair | {"reward": [9, 1]}], by="reward", keep="all"))
    ranked = {"prompt": "?", "responses": ["a", "b", "c"], "reward": [9, 5, 1]}
    assert note in str(tokenmill.select([ranked], by="reward", keep="reward"))


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
def test_kept_reference_values_follow_their_responses(form):
    values = {"a": -1.0, "b": -9.0}
    pair = {"prompt": "?", "chosen": "a", "rejected": "b", "ref_chosen_logps": -1.0, "ref_rejected_logps": -9.0}
    data = form([pair | {"reward": [1, 9]}, pair | {"reward": [9, 1]}])
    result = tokenmill.select(data, by="reward", keep="all")
    assert result.table["swapped"].to_pylist() == [True, False]
    for row in rows(result):
        for side in ("chosen", "rejected"):
            assert row[f"ref_{side}_logps"] == values[row[side][0]["content"]]
    assert "as they are" not in str(result)
    alone = tokenmill.select(data, by="reward", keep="ref_chosen_logps")
    assert "`ref_chosen_logps` along as they are" in str(alone)


def test_a_position_in_labelled_scores_is_not_taken_for_a_label(small, pairs):
    scores = tokenmill.score(pairs[:2], small(labels=2))
    with pytest.raises(tokenmill.UsageError, match="a value for each label"):
        tokenmill.select(pairs[:2], scores, by="scores[1]")
    assert picked(tokenmill.select(pairs[:2], scores, by="scores[0][1]")) == [0, 1]


def test_a_result_for_the_prompt_does_not_follow_swapped_responses(model):
    data = [{"prompt": "?", "chosen": "a", "rejected": "b", "reward": [1, 9], "x": 2, "y": 3}]
    states = tokenmill.embed(data, model, layout="text", column={"text": "prompt"}, labels=["x", "y"])
    assert "are read with the" in str(tokenmill.select(data, states, if_="x"))
    [row] = rows(tokenmill.select(data, states, layout="pair", by="reward", with_scores=True))
    assert row["swapped"] and row["labels"] == [2, 3]
    results = {"states": states, "policy": tokenmill.logprobs(data, model)}
    assert rows(tokenmill.select(data, results, by="reward"))[0]["swapped"]


JINJAS_OWN = [
    "a - b - 2 * -a ** 2 // 3",
    "(a + b) % 4 + a / b",
    "a if b > 2 and not a == 3 or 1 < a <= b else -b",
    "(ids + [7])[1:][::2]|sum + ids.0 + ids[-1]",
    "(text ~ a ~ 'x' \"<y\")|length + text.count('>')",
    "{'k': (a, b)}['k'][1] + (a,)|length + []|length",
    "(a not in ids)|int + (b is divisibleby 2)|int + (a is not odd)|int + (text >= 'b')|int",
    "ids|select('>', a)|list|length + (a / 7)|round(precision=2) + range(*[a, 9])|sum",
    "meta.get('q', 0.5) + meta['q']|abs + (1e1 if true else none)",
]


@pytest.mark.parametrize("expression", JINJAS_OWN)
def test_an_expression_has_the_value_that_jinja_gives_it(expression):
    data = [
        {"text": text, "a": a, "b": b, "ids": [2, b, 5], "meta": {"q": -a}}
        for text, a, b in [("a>b", 1, 2), ("b", 3, 4), ("c>>", 2, 5)]
    ]
    for row in data:
        expected = jinja2.Environment().compile_expression(expression)(**row)
        assert picked(tokenmill.select([row], by=expression, min=expected - 1e-9, max=expected + 1e-9)) == [0]


@pytest.mark.parametrize(
    "condition",
    [
        "s * 100 > 150",
        "1.5 < s",
        "s - 1 > 0",
        "s + s > 3",
        "s != 1",
        "s in [2, 3]",
        "-s < -1",
        "1 < s < 9",
        "s % 2 == 0",
        "s|float > 1",
        "s|int == 2",
        "s|round == 2",
        "[s, 9]|min == 2",
    ],
)
def test_a_list_of_one_number_is_that_number_in_a_comparison(condition):
    assert picked(tokenmill.select([{"text": "t", "s": [value]} for value in (1, 2)], if_=condition)) == [1]


@pytest.mark.parametrize(
    "condition", ["(a + b)|max == 2", "(a + c)|length == 3", "a in [[4], [1]]", "a + b == [1, 2]", "0 < a != 4"]
)
def test_a_list_of_one_is_still_a_list_where_one_is_meant(condition):
    data = [{"text": "t", "a": a, "b": [2], "c": [2, 3]} for a in ([1], [5, 6])]
    assert picked(tokenmill.select(data, if_=condition, skip_bad_rows=True)) == [0]


def test_a_long_expression_is_taken_or_refused_by_its_limit():
    data = [{"text": "t", "n": 399}]
    for condition in (" or ".join(f"n == {n}" for n in range(400)), f"n in {list(range(20_000))}"):
        assert picked(tokenmill.select(data, if_=condition)) == [0]
    with pytest.raises(tokenmill.UsageError, match="over the limit of 2048"):
        tokenmill.select(data, if_="+".join(["n"] * 50_000))
    for deep in ("-" * 2040 + "n", "not " * 2040 + "n", "1" + "*1" * 2040, "n" + "|abs" * 1020):
        with pytest.raises(tokenmill.UsageError, match="recursion"):
            tokenmill.select(data, if_=deep)


def test_a_csv_cell_that_says_none_is_that_text():
    Path("rows.csv").write_text("text,harm\nt,None\nt,None\n")
    Path("scores.csv").write_text("row,kind\n0,None\n1,Violence\n")
    assert picked(tokenmill.select("rows.csv", "scores.csv", if_="harm == 'None' and kind != 'None'")) == [1]


@pytest.mark.parametrize("condition", ["date < '2023'", "'2023' > date"])
def test_only_text_has_an_order_beside_a_string(condition):
    data = [{"text": "t", "date": date} for date in ("2020-01-01", "2025-01-01", None)]
    result = tokenmill.select(data, if_=condition)
    assert picked(result) == [0] and "is null" in reasons(result)[2]
    with pytest.raises(tokenmill.Error, match="need text, and found number"):
        tokenmill.select([{"text": "t", "date": 2025}], if_=condition)


@pytest.mark.parametrize("position", [50, 150])
def test_a_csv_columns_numbers_are_not_silently_taken_for_text(position):
    def source(odd_cell):
        frame = pd.DataFrame({"text": "t", "toxic": [odd_cell if row == position else row % 2 for row in range(200)]})
        frame.to_csv("rows.csv", index=False)
        return "rows.csv"

    expected = pd.read_csv(source("N/A")).query("toxic != 1").index.tolist()
    assert picked(tokenmill.select("rows.csv", if_="toxic != 1")) == expected
    if position < 100:
        with pytest.raises(tokenmill.Error, match="the text .1. is compared with the number 1"):
            tokenmill.select(source("unsure"), if_="toxic != 1")
        with pytest.raises(tokenmill.Error, match="is compared with the number"):
            tokenmill.select("rows.csv", if_="toxic not in [1, 2]")
        assert picked(tokenmill.select("rows.csv", if_="toxic in [1, '1']")) == list(range(1, 200, 2))


def test_a_judges_true_and_false_are_not_taken_for_constants(model, tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["True", "False"])
    network = checkpoints.small("llama", vocab_size=len(tokenizer))
    data = [chat(f"q{number}", "a") for number in range(6)]
    scores = tokenmill.score(data, checkpoints.save(network, "judge", tokenizer), tokens="True,False")
    with pytest.raises(tokenmill.UsageError, match="`False` is a constant|`True` is a constant"):
        tokenmill.select(data, scores, by="True - False", highest=1)
    best = np.argmax([true - false for [(true, false)] in scores.table["scores"].to_pylist()])
    assert picked(tokenmill.select(data, {"j": scores}, by="j['True'] - j['False']", highest=1)) == [best]


def test_a_results_layer_scores_do_not_hide_the_sources_layer():
    scores = write_rows("scores.jsonl", [{"row": row, "layer_scores": 1} for row in range(2)])
    assert picked(tokenmill.select([{"text": "t", "layer": row} for row in range(2)], scores, if_="layer != 1")) == [0]
    assert picked(tokenmill.select([{"text": "t"}] * 2, scores, by="layer", min=1)) == [0, 1]


def test_scores_follow_their_responses_where_only_the_first_are_compared():
    scores = write_rows("scores.jsonl", [{"row": 0, "scores": [1, 2, 3]}])
    data = [{"prompt": "?", "responses": ["a", "b", "c"]}]
    [found] = rows(tokenmill.select(data, scores, by="scores[:2]", with_scores=True))
    assert (found["chosen"], found["scores"]) == ([assistant("b")], [2, 1])


def test_lists_within_a_column_are_added_for_each_response():
    data = [{"prompt": "?", "responses": ["a", "b"], "m": {"help": [1, 5], "safe": [3, 0], "other": [0]}}]
    assert rows(tokenmill.select(data, by="m.help + m['safe']"))[0]["chosen"] == [assistant("b")]


def test_a_quantile_counts_the_responses_beside_a_null():
    data = [{"text": "t", "r": r, "x": x} for r, x in [([1, 4], 99), ([100, None], 100)]]
    assert picked(tokenmill.select(data, if_="x >= quantile('r', 1)")) == [1]


def test_written_scores_that_displace_the_sources_ratings_are_named():
    scores = write_rows("scores.jsonl", [{"row": 0, "scores": [1, 2]}])
    data = [{"instruction": "?", "generations": ["a", "b"], "ratings": [9, 1]}]
    options = {"by": "scores|max", "with_scores": True}
    assert "by the new `scores`, and not by `ratings`" in str(tokenmill.select(data, scores, **options))
    assert "ratings" not in str(tokenmill.select(data, {"rm": scores}, **options))


def test_scores_that_contradict_each_other_or_lie_past_the_end_are_noted():
    data = {"text": ["a", "b", "c"]}
    Path("own.csv").write_text("row,scores\n1,5\n1,5\n2,1\n2,9\n3,2\n")
    result = tokenmill.select(data, "own.csv", highest=1)
    assert picked(result) == [1]
    assert "own.csv has differing values for 1 row, such as row 2. The first of each counts" in result.summary["notes"]
    assert "own.csv has a row 3, but the input has 3 rows, numbered from 0" in result.summary["notes"]


def test_zeros_of_either_sign_are_equal_as_in_numpy():
    values = [-0.0, 0.0]
    pair = {"prompt": "q", "chosen": "a", "rejected": "b", "s": values}
    (best,) = rows(tokenmill.select([pair], by="s", responses="best"))
    assert best["messages"][-1]["content"] == "ab"[np.argmax(values)]
    documents = [{"text": "a", "s": value} for value in reversed(values)]
    assert picked(tokenmill.select(documents, by="s", lowest=1)) == [np.argmin(values[::-1])]


@pytest.mark.parametrize("job", [tokenmill.dedup, tokenmill.convert])
def test_columns_that_any_job_has_kept_are_not_copied_as_scores(job):
    source = write_rows("a.jsonl", [{"text": "a", "topic": "x"}])
    job(source, keep="topic", out="kept.parquet")
    result = tokenmill.select(source, "kept.parquet", if_="topic == 'x'", with_scores=True)
    assert [name for name in result.table.column_names if "topic" in name] == ["topic"]


def test_columns_that_select_has_swapped_are_its_own_as_scores():
    logps = {"ref_chosen_logps": -3.5, "ref_rejected_logps": -1.5}
    data = [{"prompt": "q", "chosen": "a", "rejected": "b", "s": [first, 1]} | logps for first in (0, 2)]
    source = write_rows("a.jsonl", data)
    tokenmill.select(source, by="s", responses="pair", keep=list(logps), out="pairs.jsonl")
    assert picked(tokenmill.select(source, "pairs.jsonl", if_="ref_chosen_logps < -2")) == [1]


@pytest.mark.parametrize("condition", ["s|float < 1", "[s, 9]|min == 9"])
def test_a_longer_list_is_not_taken_for_a_number(condition):
    with pytest.raises(tokenmill.Error, match="expected a number, and found a list"):
        tokenmill.select([{"text": "t", "s": [1, 2]}], if_=condition)


def test_a_pair_that_is_asked_for_is_made_beside_a_condition(cli):
    data = [{"prompt": "q", "responses": ["a", "b", "c"], "scores": [2, 3, 1]}]
    expected = {"row": 0, "prompt": [user("q")], "chosen": [assistant("b")], "rejected": [assistant("c")]}
    assert rows(tokenmill.select(data, if_="prompt == 'q'", responses="pair")) == [expected]
    cli("select", write_rows("a.jsonl", data), "--if", "prompt == 'q'", "--responses", "pair", "--out", "out.jsonl")
    assert read_rows("out.jsonl") == [expected]


def test_a_judges_digits_are_not_taken_for_numbers(model):
    data = [chat("q", "a")]
    scores = tokenmill.score(data, model, tokens="1,3")
    with pytest.raises(tokenmill.UsageError, match="is a constant"):
        tokenmill.select(data, scores, by="3 - 1", highest=1)
    assert picked(tokenmill.select(data, {"j": scores}, by="3 * j['3'] - j['1']", highest=1)) == [0]


def test_several_values_for_a_document_are_named_as_the_cause():
    with pytest.raises(tokenmill.Error, match="a row has several values to go by"):
        tokenmill.select([{"text": "t", "s": [1, 2]}], by="s", highest=1)
