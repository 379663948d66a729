"""Packing, and cutting steps for ranks and passes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from launcher.data.batch import pack
from launcher.data.cutting import Cutter, slots_needed
from launcher.data.example import Example, Origin, TokenSequence
from launcher.ops.tree import indices
from tests.support.trees import prefix_trees


def as_examples(sequences):
    return [Example((sequence,), Origin("test", row)) for row, sequence in enumerate(sequences)]


@given(prefix_trees(most_sequences=12))
def test_each_target_sees_exactly_its_own_prefix(sequences):
    batch = pack(sequences)
    seen = {}
    for branch in batch.tree.branches:
        path = batch.tokens[indices(branch.path)].tolist()
        seen |= {
            slot: path[: branch.depth + n + 1] for n, slot in enumerate(range(branch.slots.start, branch.slots.stop))
        }
    assert batch.positions.tolist() == [len(seen[slot]) - 1 for slot in range(len(batch.tokens))]
    found = [
        [*seen[slot], label]
        for slot, label in zip(batch.target_slots.tolist(), batch.target_labels.tolist(), strict=True)
    ]
    assert found == [s.ids[: place + 1].tolist() for s in sequences for place in np.flatnonzero(s.supervised)]
    assert len(batch.tokens) == slots_needed(as_examples(sequences))


def test_a_common_prefix_is_packed_once():
    batch = pack(TokenSequence.of(list(range(100)), [200 + n, 1]) for n in range(8))
    assert len(batch.tokens) == 100 + 8


@given(
    prefix_trees(most_sequences=12),
    st.sampled_from(["packed", "padded", "single"]),
    st.integers(1, 80),
    st.integers(1, 5),
)
def test_every_example_lands_in_one_pass_within_the_budget(sequences, packing, budget, ranks):
    cutters = [Cutter(packing, budget, rank, ranks) for rank in range(ranks)]
    batches = [batch for cutter in cutters for batch in cutter.micro_batches(cutter.share(as_examples(sequences)))]
    assert sorted(id(s) for batch in batches for s in batch.sequences) == sorted(map(id, sequences))
    for batch in batches:
        used = len(batch.tokens) if packing == "packed" else len(batch.sequences) * max(map(len, batch.sequences))
        assert len(batch.sequences) == 1 or (packing != "single" and used <= budget)


def test_ranks_get_even_shares_and_groups_stay_together():
    lengths = [90, 80, 50, 40, 30, 20, 20, 10]
    unrelated = as_examples(TokenSequence.of([], [n] * (length + 1)) for n, length in enumerate(lengths))
    assert [slots_needed(Cutter("packed", 1000, rank, 2).share(unrelated)) for rank in (0, 1)] == [170, 170]
    grouped = as_examples(TokenSequence.of([n % 2] * 100, [n] * n) for n in range(2, 10))
    assert [{e.origin.row % 2 for e in Cutter("packed", 1000, rank, 2).share(grouped)} for rank in (0, 1)] == [{0}, {1}]
