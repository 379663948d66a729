"""Compacter: bottleneck adapters whose matrices are sums of Kronecker products of rank one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.errors import InputError
from launcher.methods.adapter import Bottleneck, add_bottlenecks
from launcher.methods.base import Method
from launcher.methods.setup import Setup
from launcher.models.families import Family
from launcher.spec.methods import CompacterSpec

RULE_DEVIATION = 1e-4


class Rules(nn.Module):
    """The `n` matrices of `n` by `n` that the whole model shares. A call gathers them where they are sharded."""

    def __init__(self, n: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(n, n, n) * RULE_DEVIATION)

    def forward(self) -> Tensor:
        return self.weight.clone()


class KroneckerLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, rules: Rules) -> None:
        super().__init__()
        self._rules, n = (rules,), len(rules.weight)  # in a tuple, so that they do not become a part of each layer
        self.left, self.right = (
            nn.Parameter(torch.stack([nn.init.xavier_uniform_(torch.empty(size // n, 1))[:, 0] for _ in range(n)]))
            for size in (inputs, outputs)
        )
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        # sum_i kron(A_i, s_i t_i^T), as [outputs, inputs]. Not by einsum, which autocast would round.
        inputs = (self._rules[0]()[:, :, :, None] * self.left[:, None, None, :]).transpose(1, 2).flatten(2)
        weight = (inputs[:, :, None, :] * self.right[:, None, :, None]).sum(0).flatten(0, 1)
        return F.linear(x, weight.to(x.dtype), self.bias.to(x.dtype))


class Compacter(Method):
    spec: CompacterSpec
    mergeable = False

    def insert(self, family: Family, setup: Setup) -> None:
        width, narrow, n = family.width, self.spec.narrow(family.width), self.spec.n
        if width % n:
            raise InputError(
                f"method.n is {n}, which does not divide the model's width of {width}. Choose one that does."
            )
        family.model.compacter_rules = rules = Rules(n)

        def make() -> Bottleneck:
            return Bottleneck(KroneckerLinear(width, narrow, rules), KroneckerLinear(narrow, width, rules), F.gelu)

        add_bottlenecks(family, make)
