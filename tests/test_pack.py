"""Packing, against TRL's."""

import random
from collections import Counter
from itertools import accumulate, permutations
from pathlib import Path

import checkpoints
import datasets
import pyarrow as pa
import pytest
import trl
from helpers import IGNORE, chat, reasons, rows

import tokenmill

LENGTH = 64


def documents(count, seed=0):
    generator, texts = random.Random(seed), checkpoints.example_texts()
    return [{"text": " ".join(generator.choices(texts, k=generator.randint(1, 4)))} for _ in range(count)]


def sequences(row, name="input_ids"):
    ends = list(accumulate(row["seq_lengths"]))
    return [tuple(row[name][start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def check_rows(packed):
    for row in packed:
        used = sum(row["seq_lengths"])
        assert row["attention_mask"] == [1] * used + [0] * (LENGTH - used)
        assert row["labels"] == [x for ids in sequences(row) for x in (IGNORE, *ids[1:])] + [IGNORE] * (LENGTH - used)


@pytest.fixture(scope="module")
def corpus(tokenizer):
    data = documents(5000)
    return data, [[*ids, tokenizer.eos_token_id] for ids in tokenizer([row["text"] for row in data])["input_ids"]]


def test_wrapped_is_the_documents_end_to_end(model, corpus):
    data, ids = corpus
    result = tokenmill.pack(data, model, LENGTH)
    packed = rows(result)
    check_rows(packed)
    assert [token for row in packed for piece in sequences(row) for token in piece] == [
        token for own in ids for token in own
    ]
    assert all(all(row["attention_mask"]) for row in packed[:-1])
    counts, total = result.summary["counts"], sum(map(len, ids))
    assert counts["splits"] == sum(len(row["seq_lengths"]) for row in packed) - len(data)
    assert (counts["tokens"], counts["padding"]) == (total, len(packed) * LENGTH - total)
    assert rows(tokenmill.pack(data, model, LENGTH, threads=1)) == packed


def test_bfd_makes_trls_rows_in_an_order_that_follows_the_seed(model, corpus):
    data, ids = corpus
    packed = rows(tokenmill.pack(data, model, LENGTH, strategy="bfd"))
    check_rows(packed)
    pieces = [own[start : start + LENGTH] for own in ids for start in range(0, len(own), LENGTH)]
    theirs = trl.pack_dataset(datasets.Dataset.from_dict({"input_ids": pieces}), LENGTH, "bfd", {"batch_size": None})
    assert Counter(tuple(sequences(row)) for row in packed) == Counter(tuple(sequences(row)) for row in theirs)
    assert rows(tokenmill.pack(data, model, LENGTH, strategy="bfd", threads=1)) == packed
    assert rows(tokenmill.pack(data, model, LENGTH, strategy="bfd", seed=1)) != packed
    assert any(row["seq_lengths"][0] < LENGTH for row in packed[:20])


def test_a_chat_is_never_split_and_keeps_its_labels(model):
    data = [chat("a", "b"), chat("Why? " * 40, "c"), chat("d", "e f")]
    result, alone = tokenmill.pack(data, model, LENGTH, no_pad=True), tokenmill.tokenize(data, model, max_length=LENGTH)
    assert reasons(result) == {1: "over the length limit"}
    assert "`seq_len` is the length limit" in str(result) and "`max_length` is the length limit" in str(alone)
    assert {labels for row in rows(result) for labels in sequences(row, "labels")} == {
        tuple(row["labels"]) for row in rows(alone)
    }
    assert all(len(row["input_ids"]) == sum(row["seq_lengths"]) for row in rows(result))
    assert not tokenmill.pack(data, model, LENGTH, overflow="left").dropped


def test_tokenized_rows_pack_as_their_source_does(model, pairs):
    tokenized = tokenmill.tokenize(pairs, model, max_length=200, pad=True)
    assert rows(tokenmill.pack(tokenized, model, 256)) == rows(tokenmill.pack(pairs, model, 256))


def test_ids_in_a_csv_file_pack_as_they_do_from_parquet(model, pairs):
    for kind in ("csv", "parquet"):
        tokenmill.tokenize(pairs, model, out=f"tokens.{kind}")
        tokenmill.pack(pairs, model, 256, out=f"packed.{kind}")
    for name in ("tokens", "packed"):
        assert rows(tokenmill.pack(f"{name}.csv", model, 512)) == rows(tokenmill.pack(f"{name}.parquet", model, 512))
    Path("staged.csv").write_text('input_ids,labels,dropped\n"[3,4]",,\n,,too long\n')
    staged = tokenmill.pack("staged.csv", model, 2)
    assert rows(staged)[0]["input_ids"] == [3, 4] and reasons(staged) == {1: "dropped by an earlier stage"}


@pytest.mark.parametrize("kind", [pa.list_(pa.int8()), pa.large_list(pa.int32()), pa.list_(pa.int64(), 3)], ids=str)
def test_ids_of_any_list_type_are_packed_and_a_null_among_them_is_listed(model, kind):
    def packed(ids):
        table = pa.table({"input_ids": pa.array(ids, kind)}).slice(1)
        return tokenmill.pack(table, model, 6, strategy="wrapped", skip_bad_rows=True)

    assert rows(packed([[9, 9, 9], [1, 2, 3], [4, 5, 6]]))[0]["input_ids"] == [1, 2, 3, 4, 5, 6]
    with_null = packed([[9, 9, 9], [1, 2, 3], [7, None, 8], [4, 5, 6]])
    assert rows(with_null)[0]["input_ids"] == [1, 2, 3, 4, 5, 6] and list(reasons(with_null)) == [1]


def test_a_tokenized_file_keeps_its_strategy_and_its_tokenizer(model, llama2):
    tokenmill.tokenize(documents(20), model, out="tokens.parquet")
    assert rows(tokenmill.pack("tokens.parquet", model, LENGTH)) == rows(tokenmill.pack(documents(20), model, LENGTH))
    with pytest.raises(tokenmill.Error, match="it was tokenized for"):
        tokenmill.pack("tokens.parquet", llama2, LENGTH)


@pytest.mark.parametrize(
    "masks",
    [
        {"completion_mask": [0, 0, 0, 1, 1]},
        {"assistant_masks": [0, 1, 1, 0, 1]},
        {"completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [0, 1, 1, 0, 1]},
        {"completion_mask": [0, 0, 0, 1, 1], "labels": [IGNORE, 11, IGNORE, IGNORE, 14]},
    ],
    ids="+".join,
)
def test_masks_give_the_labels_that_trl_makes_of_them(model, masks):
    data = [{"input_ids": [10, 11, 12, 13, 14], "weights": [1.0] * 5, **masks}]
    arguments = trl.SFTConfig("out", completion_only_loss=True, use_cpu=True, bf16=False, report_to="none")
    [expected] = trl.SFTTrainer(model, arguments, train_dataset=datasets.Dataset.from_list(data)).train_dataset
    result = tokenmill.pack(data, model, 5)
    assert rows(result)[0]["labels"] == expected["labels"] and "packed without `weights`" in str(result)
    assert rows(tokenmill.pack(data, model, 5, train_on="all"))[0]["labels"] == [IGNORE, 11, 12, 13, 14]


def test_packed_rows_are_packed_again_by_their_sequences(model, pairs):
    def labelled_sequences(result):
        learned = [row for row in rows(result) if set(row["labels"]) != {IGNORE}]
        return Counter(both for row in learned for both in zip(sequences(row), sequences(row, "labels"), strict=True))

    for data in (pairs, documents(20)):
        narrow = tokenmill.pack(data, model, LENGTH, strategy="wrapped")
        assert labelled_sequences(tokenmill.pack(narrow, model, 4 * LENGTH)) == labelled_sequences(narrow)
    with pytest.raises(tokenmill.Error, match="`seq_lengths`: they do not add up to the row's 3 tokens"):
        tokenmill.pack([{"input_ids": [1, 2, 3], "seq_lengths": [2, 2]}], model, LENGTH)


def test_a_tokenized_chat_is_not_split_even_if_all_of_it_is_learned(model):
    tokenmill.tokenize([chat("a", "b"), chat("Why? " * 40, "c")], model, train_on="all", out="tokens.parquet")
    assert reasons(tokenmill.pack("tokens.parquet", model, LENGTH)) == {1: "over the length limit"}


def test_what_rows_were_tokenized_from_is_known_through_a_glob_a_selection_and_memory(model, llama2):
    ranked = [{"prompt": "q", "responses": ["a", "b"], "ranks": [2, 1]}]
    tokenmill.tokenize(ranked, model, out="tokens.parquet")
    held = tokenmill.tokenize(ranked, model)
    in_memory = [held, held.to_dataset().select([0]), tokenmill.select(held, if_="row >= 0")]
    tokenmill.select("tokens.parquet", if_="row >= 0", out="picked")
    for data in ("tok*.parquet", "picked", *in_memory):
        with pytest.raises(tokenmill.UsageError, match="which response is the best"):
            tokenmill.pack(data, model, LENGTH)
        with pytest.raises(tokenmill.Error, match="it was tokenized for"):
            tokenmill.pack(data, llama2, LENGTH)


def test_ids_keep_their_tokenizer_through_every_job_that_carries_them(model, llama2):
    tokenmill.tokenize(documents(5), llama2, with_text=True, out="tokens.parquet")
    carried = [
        tokenmill.dedup("tokens.parquet"),
        tokenmill.convert("tokens.parquet", keep="all", out="converted.jsonl").path,
        tokenmill.mix(["tokens.parquet"] * 2, keep="all"),
        tokenmill.mix(["tokens.parquet"], keep="all", tokens=100, model=model, out="mixed").path,
        tokenmill.logprobs("tokens.parquet", model, keep="input_ids", max_length=32, overflow="right"),
    ]
    for data in carried:
        assert rows(tokenmill.pack(data, llama2, LENGTH))
        with pytest.raises(tokenmill.Error, match="it was tokenized for"):
            tokenmill.pack(data, model, LENGTH)


def test_ids_that_select_takes_from_scores_keep_their_tokenizer_and_their_order(model, llama2):
    ranked = [{"prompt": "q", "responses": ["bad", "good"], "ranks": [2, 1]}]
    scores = tokenmill.logprobs(ranked, model, per_token=True)
    unchanged = tokenmill.select(ranked, scores, if_="row >= 0", with_scores=True)
    with pytest.raises(tokenmill.UsageError, match="which response is the best"):
        tokenmill.pack(unchanged, model, LENGTH)
    for responses in ("pair", "best"):
        by_rank = tokenmill.select(ranked, scores, by="-ranks", responses=responses, with_scores=True)
        assert rows(tokenmill.pack(by_rank, model, LENGTH), "labels") == rows(
            tokenmill.pack(ranked, model, LENGTH), "labels"
        )
        with pytest.raises(tokenmill.Error, match="it was tokenized for"):
            tokenmill.pack(by_rank, llama2, LENGTH)


@pytest.mark.parametrize("responses", ["pair", "best"])
def test_kept_ids_are_not_packed_as_the_best_once_select_has_reordered_their_responses(model, responses):
    tokens = tokenmill.tokenize([{"prompt": "q", "chosen": "a", "rejected": "b", "r": [0.1, 0.9]}], model, keep="all")
    for data in (tokens, tokens.table.to_pylist()):
        swapped = tokenmill.select(data, by="r", responses=responses, keep="all")
        assert "`input_ids`" in next(note for note in swapped.summary["notes"] if "order of responses" in note)
        with pytest.raises(tokenmill.UsageError, match="which response is the best"):
            tokenmill.pack(swapped, model, LENGTH)
        assert rows(tokenmill.pack(swapped, model, LENGTH, responses="all"))
    in_order = tokenmill.select(tokens, by="-r", responses=responses, keep="all")
    assert rows(tokenmill.pack(in_order, model, LENGTH)) == rows(tokenmill.pack(tokens, model, LENGTH))


def test_another_tools_metadata_does_not_stop_a_job_that_needs_no_ids(model, llama2):
    Path("rows.jsonl").write_text('{"text": "Hello there", "input_ids": [1, 2]}')
    Path("rows.jsonl.meta.json").write_text('{"source": "mine"}')
    assert rows(tokenmill.tokenize("rows.jsonl", model)) == rows(tokenmill.tokenize([{"text": "Hello there"}], model))
    tokenmill.tokenize(documents(2), model, out="own.jsonl")
    with pytest.raises(tokenmill.Error, match="it was tokenized for"):
        tokenmill.pack(tokenmill.select(["own.jsonl", "rows.jsonl"], if_="true"), llama2, LENGTH)


@pytest.mark.parametrize("order", [1, -1])
def test_joined_tables_are_not_taken_for_the_first_of_them(llama2, order):
    kinds = [[{"text": "word " * 2 * LENGTH}], [{"prompt": "q", "completion": "word " * 2 * LENGTH}]]
    joined = pa.concat_tables([tokenmill.tokenize(rows, llama2).table for rows in kinds[::order]])
    packed = tokenmill.pack(joined, llama2, LENGTH)
    assert [row.row for row in packed.dropped] == [1 if order == 1 else 0]


def test_documents_that_were_tokenized_in_memory_are_packed_as_documents(model):
    documents = [{"text": "word " * count} for count in (LENGTH // 2 + 3, LENGTH // 2 + 5, 4)]
    packed = tokenmill.pack(tokenmill.tokenize(documents, model), model, LENGTH)
    assert packed.table == tokenmill.pack(documents, model, LENGTH).table


def packed_sequences(result):
    return Counter(ids for row in rows(result) for ids in sequences(row))


@pytest.mark.parametrize("kinds", [*permutations(["documents", "chats", "pairs", "packed"], 2)], ids="+".join)
def test_files_of_ids_are_packed_together_as_each_is_alone(llama2, kinds):
    pairs = [{"prompt": f"q{number}", "chosen": "good", "rejected": "bad"} for number in range(120)]
    tokenmill.tokenize([{"text": "word " * 2 * LENGTH}] * 120, llama2, out="documents.parquet")
    tokenmill.tokenize([chat("a", "b")] * 120 + [chat("Why? " * LENGTH, "c")], llama2, out="chats.parquet")
    tokenmill.tokenize(pairs, llama2, out="pairs.parquet")
    tokenmill.pack(pairs, llama2, LENGTH, out="packed.parquet")
    files = [f"{kind}.parquet" for kind in kinds]
    first, second = (packed_sequences(tokenmill.pack(file, llama2, LENGTH, strategy="bfd")) for file in files)
    together = tokenmill.pack(files, llama2, LENGTH)
    assert packed_sequences(together) == first + second
    assert ("response is packed" in str(together)) == ("pairs" in kinds)


def test_responses_that_the_first_rows_did_not_show_are_not_left_out_unsaid(model):
    def data(first, late):
        return [{"input_ids": first}] * 100 + [{"input_ids": late}]

    result = tokenmill.pack(data([1, 2], [[3, 4], [5, 6]]), model, LENGTH)
    assert packed_sequences(result) == {(1, 2): 100, (3, 4): 1} and "only the first of two responses" in str(result)
    with pytest.raises(tokenmill.Error, match="row 100.*which response is the best"):
        tokenmill.pack(data([[1, 2], [1, 3]], [[3, 4], [5, 6], [7, 8]]), model, LENGTH)


def test_ids_of_two_tokenizers_are_still_refused_after_a_selection(model, llama2):
    files = [
        tokenmill.tokenize(documents(2), own, out=f"{name}.parquet").path for name, own in enumerate([model, llama2])
    ]
    for own in (model, llama2):
        with pytest.raises(tokenmill.Error, match="tokenized for several tokenizers"):
            tokenmill.pack(tokenmill.select(files, if_="row >= 0"), own, LENGTH)


def test_what_some_files_were_tokenized_from_is_not_assumed_of_the_others(llama2):
    tokenmill.tokenize([{"text": "word " * 2 * LENGTH}], llama2, out="documents.jsonl")
    tokenmill.tokenize([chat("Why? " * LENGTH, "c")], llama2, out="chats.jsonl")
    files = ["chats.jsonl", "documents.jsonl"]
    assert list(reasons(tokenmill.pack(tokenmill.select(files, if_="row >= 0"), llama2, LENGTH))) == [0]
    Path("chats.jsonl.meta.json").unlink()
    assert list(reasons(tokenmill.pack(files, llama2, LENGTH))) == [0]


def test_ids_that_were_only_kept_are_not_credited_to_the_jobs_tokenizer(model, llama2):
    tokenmill.logprobs([{"text": "word", "input_ids": [7, 8]}], model, keep="input_ids", out="kept.parquet")
    assert packed_sequences(tokenmill.pack("kept.parquet", llama2, LENGTH)) == {(7, 8): 1}


@pytest.mark.parametrize("overflow", ["drop", "right"])
def test_a_chat_that_fits_outlives_a_longer_one_in_its_packed_row(model, overflow):
    packed = {"input_ids": [*range(5, 13)], "labels": [IGNORE, 6, *[IGNORE] * 5, 12], "seq_lengths": [2, 6]}
    result = tokenmill.pack([packed], model, 4, no_pad=True, overflow=overflow)
    assert [(row["input_ids"], row["labels"]) for row in rows(result)] == [([5, 6], [IGNORE, 6])]
    assert "a sequence of a packed row" in str(result)


def test_ids_outside_the_vocabulary_are_warned_of(model, tokenizer):
    for highest in (len(tokenizer) - 1, len(tokenizer)):
        summary = str(tokenmill.pack([{"input_ids": [5, highest, 7]}], model, 4))
        assert ("not in the tokenizer's vocabulary" in summary) == (highest == len(tokenizer))


def test_a_long_document_is_split_though_a_chat_shares_its_packed_row(model):
    packed = {"input_ids": [*range(5, 14)], "labels": [IGNORE, IGNORE, 7, IGNORE, *range(9, 14)], "seq_lengths": [3, 6]}
    assert packed_sequences(tokenmill.pack([packed], model, 4)) == {(5, 6, 7): 1, (8, 9, 10, 11): 1, (12, 13): 1}
