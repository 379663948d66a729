"""Training a few tokens' rows of a frozen embedding and head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.errors import InputError, listing
from launcher.methods.setup import Setup
from launcher.models.families import Family
from launcher.models.weights import ReadWhole

# Tokens that never occur in training all get the same gradient, so their output rows end up parallel. In SmolLM2
# the unused end-of-turn token has a twin at 0.9999, and at 0.991 after instruction tuning.
TWIN_COSINE = 0.999
EMPTY_NORM = 1e-3  # of the median row's
ROWS_AT_ONCE = 8192


def untrained_ids(family: Family, read_ids: list[int], predicted_ids: list[int], read: ReadWhole) -> list[int]:
    """Of the tokens that the model is to read and to predict, those that it never learnt."""
    if family.kind != "decoder" or family.classifies:  # their special tokens are all in use from the start
        return []
    embedding: Any = family.embedding

    def norms(weight: Tensor) -> Tensor:
        return torch.cat([rows.float().norm(dim=1) for rows in weight.split(ROWS_AT_ONCE)])

    lengths = norms(read(embedding.weight))
    padding = getattr(embedding, "padding_idx", None)  # zero by design
    empty = EMPTY_NORM * lengths.median()
    found = {id_ for id_ in read_ids if id_ != padding and lengths[id_] < empty}
    head = read(family.head.weight)
    lengths = norms(head)
    predicted = head[predicted_ids].float()
    # Each row is parallel to itself, so a twin makes two.
    parallel = sum(
        (rows.float() @ predicted.T > TWIN_COSINE * own[:, None] * lengths[predicted_ids]).sum(0)
        for rows, own in zip(head.split(ROWS_AT_ONCE), lengths.split(ROWS_AT_ONCE), strict=True)
    )
    unlearnt = (lengths[predicted_ids] < EMPTY_NORM * lengths.median()) | (parallel > 1)
    found.update(id_ for id_, flag in zip(predicted_ids, unlearnt.tolist(), strict=True) if flag)
    return sorted(found)


class RowsHead(nn.Linear):
    """A head in which `token_rows` stand in for the rows `token_ids` of the weight."""

    is_sum_of_products = True
    token_rows: nn.Parameter
    token_ids: Tensor

    def __init__(self, base: nn.Linear) -> None:
        super().__init__(base.in_features, base.out_features, device="meta")
        self.weight, self.bias = base.weight, base.bias

    def low_rank(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and a weight whose product is what the rows change."""
        change = self.token_rows - self.weight[self.token_ids]
        return F.linear(x, change), F.one_hot(self.token_ids, self.out_features).T.to(change.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + F.linear(*self.low_rank(x))


def _use_rows(embedding: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    trained, which = (inputs[0][..., None] == embedding.token_ids).max(-1)
    rows = embedding.token_rows[which] * getattr(embedding, "embed_scale", 1)
    return torch.where(trained[..., None], rows.to(output.dtype), output)


def train_token_rows(family: Family, setup: Setup) -> None:
    """Train the untrained tokens' input and output rows, unless the whole matrix is trained already."""
    if not setup.untrained_tokens or family.classifies:
        return
    ids = torch.tensor(sorted(setup.untrained_tokens))
    embedding: Any = family.embedding
    if type(family.head) is not nn.Linear:
        raise InputError(
            f"The model has not learnt {listing(setup.untrained_tokens.values())}, so their rows in "
            f"{family.name_of(family.head)} must be trained, which an adapter on that layer rules out. Move it from "
            "method.targets to method.modules_to_save."
        )

    def attach(module: Any, rows: nn.Parameter | None = None) -> None:
        module.register_buffer("token_ids", ids, persistent=False)
        module.token_rows = nn.Parameter(setup.read(module.weight)[ids].float()) if rows is None else rows

    if not embedding.weight.requires_grad:
        attach(embedding)
        embedding.register_forward_hook(_use_rows)
    if not family.head.weight.requires_grad:
        head = RowsHead(family.head)
        attach(head, embedding.token_rows if head.weight is embedding.weight else None)
        family.model.set_submodule(family.name_of(family.head), head)


def modules_with_rows(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "token_rows")}
