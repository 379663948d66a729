"""Which examples each step holds."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from launcher.data.batch import Batch
from launcher.data.cutting import Cutter, slots_needed
from launcher.data.example import Example
from launcher.data.order import epoch_members, epoch_size, generator, grouped_order, prefix_groups, shuffled
from launcher.data.sets import ExampleSet
from launcher.plan.facts import DataFacts
from launcher.spec.job import TrainSpec

SAMPLED_EXAMPLES = 256


@dataclass(frozen=True)
class Step:
    number: int
    examples: int  # over all ranks
    tokens: int  # over all ranks, before sharing
    own_examples: int
    batches: list[Batch]  # this rank's


class Steps:
    """The order depends on the seed and the epoch alone, so a step's number is all that a resume needs."""

    def __init__(self, examples: ExampleSet, train: TrainSpec) -> None:
        self._examples = examples
        self._train = train
        self._per_epoch = math.ceil(epoch_size(examples) / train.batch_size)
        self._groups = prefix_groups(examples) if train.order == "by_prefix" else None
        self._order = (-1, np.arange(0))

    def examples(self, number: int) -> list[Example]:
        """Steps count from 1."""
        epoch, index = divmod(number - 1, self._per_epoch)
        if self._order[0] != epoch:
            self._order = (epoch, self._epoch_order(epoch))
        size = self._train.batch_size
        return [self._examples[row] for row in self._order[1][index * size : (index + 1) * size]]

    def _epoch_order(self, epoch: int) -> np.ndarray:
        rng = generator(self._train.seed, epoch) if self._train.shuffle else None
        members = epoch_members(self._examples, self._train.seed, epoch)
        if self._groups is not None:
            return members[grouped_order(self._groups[members], self._train.batch_size, rng)]
        return shuffled(members, self._examples.column("follows"), rng) if rng else members

    def step(self, number: int, cutter: Cutter) -> Step:
        examples = self.examples(number)
        share = cutter.share(examples)
        tokens = sum(example.tokens for example in examples)
        batches = [replace(batch, draw=(self._train.seed, number)) for batch in cutter.micro_batches(share)]
        return Step(number, len(examples), tokens, len(share), batches)

    def prepared(self, first: int, last: int, cutter: Cutter) -> Iterator[Step]:
        """Steps `first` to `last`. Each is packed while the one before it runs."""
        with ThreadPoolExecutor(1) as pool:
            coming = (pool.submit(self.step, number, cutter) for number in range(first, last + 1))
            ahead = next(coming, None)
            while ahead:
                step, ahead = ahead.result(), next(coming, None)
                yield step

    def facts(self, sampled: int = SAMPLED_EXAMPLES) -> DataFacts:
        """Of the first epoch. What prefixes save is measured on its first `sampled` examples."""
        unshared = slots = 0
        for number in range(1, min(self._per_epoch, math.ceil(sampled / self._train.batch_size)) + 1):
            step = self.examples(number)
            unshared += sum(len(sequence.inputs) for example in step for sequence in example.sequences)
            slots += slots_needed(step)
        members, tokens = self._order[1], self._examples.column("tokens")
        return DataFacts(
            examples=len(members),
            tokens=int(tokens[members].sum()),
            supervised_tokens=int(self._examples.column("targets")[members].sum()),
            longest=int(tokens.max()),
            shared=round(1 - slots / unshared, 3),
        )
