"""A trained model, ready for use."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.data.batch import pack
from launcher.data.chat_template import Text
from launcher.data.example import TokenSequence
from launcher.data.formats import restore_format
from launcher.data.formats.base import TYPED
from launcher.data.formats.classification import Classification
from launcher.data.limits import Limits, layout_for
from launcher.data.prompter import Prompter
from launcher.data.rows import Row
from launcher.engine.device import device_for
from launcher.errors import InputError
from launcher.evaluation.generation import Ids, Limit, generate, stock_answers
from launcher.evaluation.held import HeldModel
from launcher.evaluation.summaries import checked, compress, read_summary, reading, tokens_of
from launcher.export.description import Description
from launcher.export.trained import Trained
from launcher.methods import make_method
from launcher.models.families import family_of
from launcher.models.precision import DTYPES
from launcher.objectives import make_objective
from launcher.objectives.classification import Classify
from launcher.spawn.environment import Place
from launcher.spec.job import Precision

Prompt = str | Mapping[str, Any] | Sequence[Mapping[str, Any]] | Row
"""Text, the columns of a row like those that were trained on, or the messages of a conversation."""
FEWEST_FOR_PROBE = 4  # fewer prompts do not repay the search for a faster path


class TunedModel:
    """Prompts are put in the form that was trained: a chat turn, a template, or verbatim."""

    def __init__(self, model: Any, tokenizer: Any, description: Description, *, ready: bool = True) -> None:
        """With `ready`, the time that the fixed path takes to set up is spent now, and not in a later call."""
        self.tokenizer = tokenizer
        self._prompter = Prompter(tokenizer, description.model.template_date, family_of(model).kind)
        self.format = restore_format(description.form, self._prompter, description.objective)
        self._objective = make_objective(description.objective, self._prompter)
        self._stop_ids: list[int] = description.generation_config(model).eos_token_id
        self._held = HeldModel(model, make_method(description.method), self.format.sample)
        if ready:
            self._held.fix()

    @property
    def model(self) -> Any:
        """Called like a model of transformers. It may be changed, so the other methods then keep no faster copy."""
        return self._held.lend()

    @model.setter
    def model(self, model: Any) -> None:
        self._held.lend()
        self._held.model = model

    def generate(
        self, prompt: Prompt, max_new_tokens: int = 256, *, summary: Tensor | None = None, **options: Any
    ) -> str:
        """The answer alone. It is greedy, unless `options` for the `generate` of transformers say otherwise.

        After classification, it is the name of the likeliest class. `summary` is what `compress` made of a context.
        """
        return self.generate_many([prompt], max_new_tokens, summary=summary, **options)[0]

    def generate_many(
        self, prompts: Sequence[Prompt], max_new_tokens: int = 256, *, summary: Tensor | None = None, **options: Any
    ) -> list[str]:
        with reading(self._held.model, summary):
            if isinstance(self._objective, Classify) and not self._objective.generates:
                return [max(chances, key=chances.__getitem__) for chances in self.classify_many(prompts)]
            encoded = [self._prompt_ids(self._text(prompt), summary) for prompt in prompts]
            if options or (len(prompts) < FEWEST_FOR_PROBE and not self._held.is_fixed):
                limit = Limit.of(self._held.model, self._stop_ids, max_new_tokens)
                answers = stock_answers(self._held.model, encoded, limit, options)
            else:
                with self._held.runner(fast=True) as runner:
                    answers = generate(runner, encoded, self._stop_ids, max_new_tokens)
        return [self._prompter.decode(answer, after=prompt) for prompt, answer in zip(encoded, answers, strict=True)]

    def compress(self, text: str, summary: Tensor | None = None) -> Tensor:
        """After AutoCompressor training: `[vectors, width]` that stand for the text. It may continue a `summary`."""
        tokens_of(self._held.model)
        if not text.strip():
            raise InputError("There is no text to compress.")
        ids, spec = self._prompt_ids(Text(text), summary), self._objective.spec
        with self._held.runner(fast=len(ids) > FEWEST_FOR_PROBE * max(spec.segment_lengths)) as runner:
            return compress(runner, spec, ids, None if summary is None else checked(self._held.model, summary))

    def classify(self, prompt: Prompt) -> dict[str, float]:
        """After classification: each class's probability, by name."""
        return self.classify_many([prompt])[0]

    def classify_many(self, prompts: Sequence[Prompt]) -> list[dict[str, float]]:
        objective, format_ = self._objective, self.format
        if not isinstance(objective, Classify) or not isinstance(format_, Classification):
            raise InputError("This model was not trained for classification. Use generate or log_prob.")
        room = Limit.of(self._held.model, [], 1).context
        format_.limits = Limits(sys.maxsize, room, "truncate", layout=layout_for(self._prompter.kind, objective.spec))
        examples = [format_.fitted(format_.checked(_as_row(prompt)), 0) for prompt in prompts]
        found: dict[TokenSequence, list[float]] = {}
        with self._held.runner(fast=len(prompts) >= FEWEST_FOR_PROBE) as runner, runner.passes() as forward:
            for batch in runner.cutter.micro_batches(examples):
                found |= dict(
                    zip(batch.sequences, objective.log_likelihoods(forward, batch)[0].softmax(1).tolist(), strict=True)
                )
        return [dict(zip(objective.spec.names, found[example.sequences[0]], strict=True)) for example in examples]

    def log_prob(self, prompt: Prompt, completion: str, *, summary: Tensor | None = None) -> float:
        """The log-probability of the completion as a whole answer: the sum over its tokens and the closing one."""
        if isinstance(self.format, Classification) and not self.format.has_answers:
            row = self.format.checked(_as_row(prompt))
            batch = pack([self.format.labelled(row, self.format.class_of(completion, row))])
        else:
            text = self._text(prompt, completion)
            batch = pack([TokenSequence.of(self._prompt_ids(text, summary), self._prompter.answer_ids(text))])
        model = self._held.model
        with reading(model, summary), self._held.runner(fast=False) as runner, torch.no_grad():
            network = runner.network
            with network.as_stock() if network.family.packing_limit(len(batch.sequences[0])) else nullcontext():
                return -float(network.loss(batch))

    def read_summary(self, path: str | PathLike[str]) -> Tensor:
        """A file that `zerolora compress` wrote."""
        return read_summary(Path(path), self._held.model)

    def _text(self, prompt: Prompt, answer: str | None = None) -> Text:
        if isinstance(prompt, str | Row | Mapping):
            return self.format.text(_as_row(prompt), answer)
        if not self.format.chat:
            raise InputError("This model was not trained on a chat template, so it takes no messages. Give it text.")
        row = Row({"messages": [dict(message) for message in prompt]}, TYPED)
        return restore_format({"format": "chat"}, self._prompter).text(row, answer)

    def _prompt_ids(self, text: Text, summary: Tensor | None) -> Ids:
        if not (ids := self._prompter.prompt_ids(text)):
            raise InputError("The prompt is empty, and this model has no token to start from.")
        if summary is not None and not text.chat:  # as in training, only a document's first segment has a start token
            return ids[len(self._prompter.prompt_ids(Text(""))) :] or ids
        return ids


def _as_row(prompt: Prompt) -> str | Row:
    if not isinstance(prompt, str | Row | Mapping):
        raise InputError("A prompt is text, or a dict with the columns that were trained on.")
    return Row(dict(prompt), TYPED) if isinstance(prompt, Mapping) else prompt


def load(run: str | PathLike[str], *, precision: Precision | None = None) -> TunedModel:
    """Open a run folder, a checkpoint or an exported folder.

    The model goes to the first GPU in the precision that it was trained in, or stays on the CPU in fp32.
    """
    return open_tuned(Trained.find(Path(run)), precision)


def open_tuned(trained: Trained, precision: Precision | None = None, *, ready: bool = True) -> TunedModel:
    device = device_for(Place())
    dtype = DTYPES[precision or (trained.description.precision if device.type == "cuda" else "fp32")]
    source = trained.source()
    model = trained.load(source, dtype)
    for module in model.modules():  # not model.to(dtype), which would round the rotary frequencies too
        is_ours = type(module).__module__.startswith("launcher.")  # and so casts as it goes, losing no small update
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad and (not is_ours or name == "token_rows"):
                parameter.data = parameter.data.to(dtype)
    return TunedModel(model.to(device), source.tokenizer, trained.description, ready=ready)
