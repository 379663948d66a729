"""Random prefix trees."""

import numpy as np
from hypothesis import strategies as st

from launcher.data.example import TokenSequence


@st.composite
def prefix_trees(draw, most_sequences=6, most_new=20):
    """Each sequence continues some start of an earlier one: none of it, part of it or all of it."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    paths = [[]]
    for _ in range(draw(st.integers(1, most_sequences))):
        parent = paths[rng.integers(len(paths))]
        start = parent[: rng.choice([len(parent), rng.integers(len(parent) + 1)])]
        paths.append(start + rng.integers(4, 300, rng.integers(max(0, 2 - len(start)), most_new)).tolist())
    sequences = []
    for ids in paths[1:]:
        supervised = rng.random(len(ids)) < 0.6
        supervised[rng.integers(1, len(ids))], supervised[0] = True, False
        sequences.append(TokenSequence(np.array(ids, dtype=np.int32), supervised))
    return sequences
