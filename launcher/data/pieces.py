"""Cutting a micro-batch into its common trunk and pieces that need nothing but the trunk.

Each piece can then go forward and backward alone, so a long prefix is computed once in the memory of a short pass.
"""

from dataclasses import dataclass

from torch import Tensor

from launcher.data.batch import Batch
from launcher.ops.tree import Branch, Tree, cut, extended, size_of


@dataclass(frozen=True)
class Piece:
    tokens: Tensor
    positions: Tensor
    tree: Tree
    target_slots: Tensor
    target_labels: Tensor


def split(whole: Batch | Piece, budget: int) -> tuple[Piece | None, list[Piece]]:
    """The trunk, if there is one, and pieces of about `budget` slots. No pieces if it is best left whole."""
    tree = whole.tree
    first, *others = tree.branches
    if not others:
        return None, []
    depth = min(branch.depth for branch in others)
    trunk = depth - tree.past
    size = (tree.slots - trunk) / max(1, round((tree.slots - trunk) / budget))
    runs: list[list[Branch]] = []
    for branch in [Branch(slice(trunk, first.slots.stop), first.path), *others]:
        # A branch that starts deeper reads keys of the one before it.
        middle = branch.slots.start + branch.length / 2
        if runs and (branch.depth > depth or middle - runs[-1][0].slots.start <= size):
            runs[-1].append(branch)
        elif branch.length:
            runs.append([branch])
    if len(runs) == 1:
        return None, []
    stem = Branch(slice(0, trunk), (slice(0, depth),))
    return _piece(whole, [stem], tree.past) if trunk else None, [_piece(whole, run, depth) for run in runs]


def _piece(whole: Batch | Piece, branches: list[Branch], past: int) -> Piece:
    start, stop = branches[0].slots.start, branches[-1].slots.stop
    shift = past - whole.tree.past - start

    def moved(branch: Branch) -> Branch:
        path = cut(branch.path, 0, past)
        for part in cut(branch.path, past, size_of(branch.path)):
            path = extended(path, slice(part.start + shift, part.stop + shift))
        return Branch(slice(branch.slots.start - start, branch.slots.stop - start), path)

    own = (whole.target_slots >= start) & (whole.target_slots < stop)
    tree = Tree([moved(branch) for branch in branches], past)
    targets = whole.target_slots[own] - start, whole.target_labels[own]
    return Piece(whole.tokens[start:stop], whole.positions[start:stop], tree, *targets)
