"""Greedy answers to many prompts, in groups of like length."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.data.batch import Batch, next_tokens
from launcher.data.example import Example, Origin, TokenSequence
from launcher.errors import InputError
from launcher.evaluation.runner import Runner
from launcher.models.network import Forward
from launcher.models.positions import context_of
from launcher.models.root import root_of
from launcher.models.stock import padded, real
from launcher.ops.key_values import Extending, Filling, KeyValues
from launcher.ops.loss import likeliest

Ids = list[int]
MOST_ROWS, STOCK_ROWS = 256, 16
CPU_CACHE_BYTES = 1 << 30
LONGEST_MATCH = 4
# A model's own generation config may hold any of these, and they act on greedy answers too.
_GREEDY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "early_stopping": False,
    "length_penalty": 1.0,
}


@dataclass(frozen=True)
class Limit:
    """Where an answer ends."""

    stop_ids: Sequence[int]
    max_new_tokens: int
    context: int | None
    apart: bool = False
    """The answer goes to a decoder of its own, and so has the whole context."""

    @classmethod
    def of(cls, model: Any, stop_ids: Sequence[int], max_new_tokens: int) -> "Limit":
        if max_new_tokens < 1:
            raise InputError(f"max_new_tokens is {max_new_tokens}. Give at least 1.")
        context, root = context_of(model.config), root_of(model)
        return cls(
            stop_ids,
            max_new_tokens,
            context and context - (root.positions if root else 0),
            model.config.is_encoder_decoder,
        )

    def room(self, prompt: Ids) -> int:
        if self.context is None:
            return self.max_new_tokens
        if len(prompt) >= self.context + self.apart:
            raise InputError(f"A prompt has {len(prompt)} tokens, and the model's context is {self.context}.")
        return min(self.max_new_tokens, self.context - (0 if self.apart else len(prompt)))


def generate(runner: Runner, prompts: Sequence[Ids], stop_ids: Sequence[int], max_new_tokens: int) -> list[Ids]:
    """Each answer without its stop token. Every rank must make the call, with the same prompts, and gets them all."""
    network, ranks = runner.network, runner.ranks
    limit = Limit.of(network.model, stop_ids, max_new_tokens)
    longest = max((len(prompt) + limit.room(prompt) for prompt in prompts), default=0)
    alone = network.path.packing == "single" or (network.family.packing_limit(longest) or [""])[0] == "single"
    if network.path.shares:
        has_cache = not getattr(network.model, "needs_whole_sequences", False)
        cached = _with_renewed_cache if alone and network.family.cache_lifetime else _with_cache
        continued, sizes = cached if has_cache else _without_cache, (MOST_ROWS, _cache_tokens(runner))
    else:
        continued, sizes = _without_cache if runner.filler else _by_stock, (STOCK_ROWS, sys.maxsize)
    own = _by_length(prompts)[ranks.rank :: ranks.count]
    with runner.passes(lambda filler: _likeliest(runner.forward, filler)) as forward:
        answer = partial(continued, runner, forward)
        answers = _in_groups(answer, [prompts[index] for index in own], limit, 1 if alone else sizes[0], sizes[1])
    found = dict(pair for share in ranks.gather(list(zip(own, answers, strict=True))) for pair in share)
    return [found[index] for index in range(len(prompts))]


def _by_length(prompts: Sequence[Ids]) -> list[int]:
    return sorted(range(len(prompts)), key=lambda index: len(prompts[index]))


def _in_groups(
    answer: Callable[[list[Ids], Limit], list[Ids]], prompts: Sequence[Ids], limit: Limit, rows: int, tokens: int
) -> list[Ids]:
    """In the order of the prompts. A group has at most so many rows, and so many tokens with its padding."""
    groups: list[list[int]] = []
    for index in _by_length(prompts):
        width = len(prompts[index]) + limit.room(prompts[index])
        if not groups or len(groups[-1]) == rows or (len(groups[-1]) + 1) * width > tokens:
            groups.append([])
        groups[-1].append(index)
    found: dict[int, Ids] = {}
    for group in groups:
        found |= zip(group, answer([prompts[index] for index in group], limit), strict=True)
    return [found[index] for index in range(len(prompts))]


def _cache_tokens(runner: Runner) -> int:
    network = runner.network
    token_bytes = 2 * len(network.family.layers) * network.family.key_width * network.dtype.itemsize
    if network.device.type != "cuda":
        return int(CPU_CACHE_BYTES // token_bytes)
    unused = torch.cuda.memory_reserved(network.device) - torch.cuda.memory_allocated(network.device)
    return int((torch.cuda.mem_get_info(network.device)[0] + unused) // 3 // token_bytes)


def _likeliest(forward: Forward, batch: Batch) -> list[int]:
    return forward(lambda network: likeliest(network.logits(batch).float())).tolist()


def _passes(runner: Runner, prompts: Sequence[Ids], answers: Sequence[Ids]) -> Iterator[tuple[list[int], Batch]]:
    """Micro-batches whose last target for each prompt is its answer's next token, and which prompts those are."""
    apart = runner.network.family.kind != "decoder"
    parts = (
        (prompt, answer) if apart else (prompt + answer, []) for prompt, answer in zip(prompts, answers, strict=True)
    )
    examples = [Example((TokenSequence.of(read, [*written, 0]),), Origin("", 0)) for read, written in parts]
    rows = {example.sequences[0]: row for row, example in enumerate(examples)}
    for batch in runner.cutter.micro_batches(examples):
        yield [rows[sequence] for sequence in batch.sequences], batch


class _Answers:
    def __init__(self, prompts: list[Ids], limit: Limit) -> None:
        self.ids: list[Ids] = [[] for _ in prompts]
        self.open = set(range(len(prompts)))
        self.room, self._stop_ids = [limit.room(prompt) for prompt in prompts], set(limit.stop_ids)

    def extend(self, rows: Collection[int], tokens: Collection[int]) -> None:
        for row, token in zip(rows, tokens, strict=True):
            if row in self.open and token not in self._stop_ids:
                self.ids[row].append(token)
            if token in self._stop_ids or len(self.ids[row]) == self.room[row]:
                self.open.discard(row)


def _with_cache(runner: Runner, forward: Forward, prompts: list[Ids], limit: Limit) -> list[Ids]:
    """Common prefixes are read once, and rows that have ended leave the group."""
    answers, root = _Answers(prompts, limit), root_of(runner.network.model)
    prompts = [root.ids + prompt for prompt in prompts] if root else prompts
    store = KeyValues([len(prompt) for prompt in prompts], runner.network.device)
    for rows, batch in _passes(runner, prompts, answers.ids):
        answers.extend(rows, _likeliest(forward, replace(batch, attention=Filling(store, rows, batch.paths))))
    rows = list(range(len(prompts)))
    while answers.open:
        # To drop rows copies all the others, so it waits until that pays.
        if not store.room or len(rows) - len(answers.open) > len(rows) // 4:
            store.keep([place for place, row in enumerate(rows) if row in answers.open])
            rows = [row for row in rows if row in answers.open]
        if len(rows) == 1 and not runner.network.family.packing_limit(len(prompts[rows[0]]) + limit.max_new_tokens):
            _extend_by_guessing(forward, store, answers, rows[0], prompts[rows[0]])
            continue
        last = [(answers.ids[row] or prompts[row])[-1] for row in rows]
        positions = [len(prompts[row]) + len(answers.ids[row]) - 1 for row in rows]
        answers.extend(rows, _likeliest(forward, next_tokens(last, positions, Extending(store))))
    return answers.ids


def _with_renewed_cache(runner: Runner, forward: Forward, prompts: list[Ids], limit: Limit) -> list[Ids]:
    """For a lone prompt. Once its text outgrows the cache's lifetime, all of it is read again."""
    (prompt,), root = prompts, root_of(runner.network.model)
    early = (runner.network.family.cache_lifetime or 0) + 1 - len(prompt) - (root.positions if root else 0)
    if not 0 < early < limit.room(prompt):
        return _with_cache(runner, forward, prompts, limit)
    (answer,) = _with_cache(runner, forward, prompts, replace(limit, max_new_tokens=early))
    if len(answer) == early:
        rest = replace(limit, max_new_tokens=limit.max_new_tokens - early)
        answer += _with_cache(runner, forward, [prompt + answer], rest)[0]
    return [answer]


def _extend_by_guessing(forward: Forward, store: KeyValues, answers: _Answers, row: int, prompt: Ids) -> None:
    """A pass over a few tokens takes little longer than one over one. A guess is kept if the model makes it too."""
    ids = prompt + answers.ids[row]
    tokens = [ids[-1], *_guesses(ids)][: min(store.room, answers.room[row] - len(answers.ids[row]))]
    positions = list(range(len(ids) - 1, len(ids) - 1 + len(tokens)))
    found = _likeliest(forward, next_tokens(tokens, positions, Extending(store, len(tokens))))
    kept = next((place for place in range(1, len(tokens)) if tokens[place] != found[place - 1]), len(tokens))
    store.end -= len(tokens) - kept
    for token in found[:kept]:
        answers.extend([row], [token])


def _guesses(ids: Ids) -> Ids:
    """What followed when the text last ended as it does now. The longer the match, the more of it."""
    text, length = np.array(ids), 0
    ends = np.arange(len(text) - 1)
    while length < LONGEST_MATCH and len(longer := ends[(ends >= length) & (text[ends - length] == ids[-1 - length])]):
        ends, length = longer, length + 1
    return np.resize(text[ends[-1] + 1 :], 2 * length - 1).tolist() if length else []


def _without_cache(runner: Runner, forward: Forward, prompts: list[Ids], limit: Limit) -> list[Ids]:
    """Where neither our cache nor the stock one can serve: each token reads all before it again."""
    answers = _Answers(prompts, limit)
    while going := sorted(answers.open):
        for places, batch in _passes(runner, [prompts[row] for row in going], [answers.ids[row] for row in going]):
            last = dict(zip(batch.target_sequences.tolist(), _likeliest(forward, batch), strict=True))
            answers.extend([going[place] for place in places], last.values())
    return answers.ids


def _by_stock(runner: Runner, forward: Forward, prompts: list[Ids], limit: Limit) -> list[Ids]:
    answers: list[Ids] = []

    def computation(network: Any) -> Tensor:
        with network.as_stock():
            answers.extend(_stock_group(network.model, prompts, limit, {}))
        return torch.zeros(())

    forward(computation)
    return answers


def stock_answers(model: Any, prompts: list[Ids], limit: Limit, options: dict[str, Any]) -> list[Ids]:
    """By the `generate` of transformers. With `options`, the model's own generation config applies too."""
    return _in_groups(partial(_stock_group, model, options=options), prompts, limit, STOCK_ROWS, sys.maxsize)


def _stock_group(model: Any, prompts: list[Ids], limit: Limit, options: dict[str, Any]) -> list[Ids]:
    rooms, width = {limit.room(prompt) for prompt in prompts}, max(map(len, prompts))
    # A model with attention of its own may ignore the mask that padding needs, and a prompt near the end of the
    # context would cut the others' answers short.
    pads = limit.apart or (model._can_set_attn_implementation() and not root_of(model))
    if len(prompts) > 1 and (len(rooms) > 1 or not pads):
        return [_stock_group(model, [prompt], limit, options)[0] for prompt in prompts]
    if limit.apart:  # an encoder may count positions from the row's start
        arrays = [np.array(prompt) for prompt in prompts]
        ids, mask = padded(arrays, model.device), real(arrays, model.device)
    else:  # padded with its own first token, so that a penalty on repetition sees nothing new
        ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
    stops = list(limit.stop_ids)
    settings = {"eos_token_id": stops, "pad_token_id": stops[0]} | (
        {"do_sample": False} | options if options else _GREEDY
    )
    if "attention_mask" in signature(model.forward).parameters:
        settings["attention_mask"] = mask
    rows = model.generate(input_ids=ids, max_new_tokens=rooms.pop(), **settings)[
        :, 1 if limit.apart else width :
    ].tolist()
    return [row[: next((place for place, id_ in enumerate(row) if id_ in stops), len(row))] for row in rows]
