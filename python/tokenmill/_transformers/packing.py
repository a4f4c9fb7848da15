"""Arranging texts into the rows of batches, so that little is computed twice and little is padded."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from os.path import commonprefix

# A batch takes no row that is this much shorter than its first.
MOST_PADDING = 0.1
# The mask of a row with branches is a square, which grows too large beyond this.
LONGEST_BRANCHED_ROW = 8192


@dataclass
class SharingLimits:
    """The most tokens that a row with branches has in one text, and in all."""

    depth: int = sys.maxsize
    length: int = sys.maxsize


@dataclass
class Row:
    """A trie, depth first."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # For each node, one past its last descendant. So a node sees an earlier one exactly if it lies before that.
    ends: list[int] = field(default_factory=list)
    # The node at each position of each text, by the text's index.
    paths: dict[int, list[int]] = field(default_factory=dict)
    has_branches: bool = False

    def add(self, index: int, tokens: list[int], shared: int) -> None:
        """`shared` of the tokens are those of the text that was added last."""
        last_path = next(reversed(self.paths.values()), [])
        self.has_branches |= shared < len(last_path)
        path = last_path[:shared] + list(range(len(self.tokens), len(self.tokens) + len(tokens) - shared))
        self.tokens += tokens[shared:]
        self.positions += range(shared, len(tokens))
        self.ends += [0] * (len(tokens) - shared)
        for node in path:
            self.ends[node] = len(self.tokens)
        self.paths[index] = path


def separate_rows(texts: list[list[int]]) -> list[Row]:
    rows = [Row() for _ in texts]
    for index, (row, tokens) in enumerate(zip(rows, texts, strict=True)):
        row.add(index, tokens, 0)
    return rows


def shared_rows(texts: list[list[int]], limits: SharingLimits, hidden: int, skips_masked: bool = False) -> list[Row]:
    """Texts join a row wherever that saves more than its mask costs."""

    def cost(length: int, has_branches: bool) -> float:
        scored_keys = length if has_branches and not skips_masked else length / 2
        # A token's products cost as much as its attention to about six times `hidden` keys.
        return length * (1 + scored_keys / (6 * hidden))

    rows: list[Row] = []
    previous: list[int] = []
    for index in sorted(range(len(texts)), key=texts.__getitem__):
        tokens = texts[index]
        shared = len(commonprefix([previous, tokens]))
        joins = False
        if shared:
            row = rows[-1]
            length = len(row.tokens) + len(tokens) - shared
            has_branches = row.has_branches or shared < len(previous)
            depth = max(max(row.positions) + 1, len(tokens))
            fits = not has_branches or (depth <= limits.depth and length <= min(limits.length, LONGEST_BRANCHED_ROW))
            apart = cost(len(row.tokens), row.has_branches) + cost(len(tokens), False)
            joins = fits and cost(length, has_branches) < apart
        if not joins:
            rows.append(Row())
        rows[-1].add(index, tokens, shared if joins else 0)
        previous = tokens
    return rows


def batches(rows: list[Row], most_tokens: int) -> Iterator[list[Row]]:
    """Rows of like length, the longest first. Those with branches are kept apart from those that need no mask."""
    batch: list[Row] = []
    for row in sorted(rows, key=lambda row: (row.has_branches, len(row.tokens)), reverse=True):
        if batch:
            width = len(batch[0].tokens)
            is_alike = row.has_branches == batch[0].has_branches and len(row.tokens) >= (1 - MOST_PADDING) * width
            if not is_alike or (len(batch) + 1) * width > most_tokens:
                yield batch
                batch = []
        batch.append(row)
    yield batch
