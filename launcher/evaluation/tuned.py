"""A trained model, ready for use."""

from collections.abc import Mapping, Sequence
from inspect import signature
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from launcher.data.batch import pack
from launcher.data.example import TokenSequence
from launcher.data.formats import TYPED, restore_format
from launcher.data.prompter import Prompter, Text
from launcher.data.rows import Row
from launcher.engine.device import device_for
from launcher.errors import InputError
from launcher.export.description import Description
from launcher.export.trained import Trained
from launcher.models.network import Network
from launcher.models.precision import DTYPES
from launcher.models.source import context_of
from launcher.spawn.environment import Place
from launcher.spec.job import Precision

Prompt = str | Mapping[str, Any] | Row
"""Text, or the columns of a row like those that were trained on."""
PROMPTS_AT_ONCE = 16


class TunedModel:
    """Prompts are put in the form that was trained: a chat turn, a template, or verbatim."""

    def __init__(self, model: Any, tokenizer: Any, description: Description) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._prompter = Prompter(tokenizer, description.model.template_date)
        self._format = restore_format(description.form, self._prompter)
        self._stop_ids: list[int] = description.generation_config(model).eos_token_id

    def generate(self, prompt: Prompt, max_new_tokens: int = 256, **options: Any) -> str:
        """The answer alone. It is greedy, unless `options` for the `generate` of transformers say otherwise."""
        return self.generate_many([prompt], max_new_tokens, **options)[0]

    def generate_many(self, prompts: Sequence[Prompt], max_new_tokens: int = 256, **options: Any) -> list[str]:
        encoded = [self._prompt_ids(self._text(prompt)) for prompt in prompts]
        # A model with attention of its own may ignore the mask that padding needs.
        size = PROMPTS_AT_ONCE if self.model._can_set_attn_implementation() else 1
        order = sorted(range(len(encoded)), key=lambda index: len(encoded[index]))
        context = context_of(self.model.config)
        answers: dict[int, str] = {}
        while order:
            # A prompt near the end of the context goes alone, so that it does not cut the others' answers short.
            roomy = [i for i in order[:size] if context is None or len(encoded[i]) + max_new_tokens <= context]
            group = roomy or order[:1]
            room = max_new_tokens if roomy or context is None else context - len(encoded[group[0]])
            if room < 1:
                raise InputError(f"A prompt has {len(encoded[group[0]])} tokens, and the model's context is {context}.")
            answers |= zip(group, self._answers([encoded[index] for index in group], room, options), strict=True)
            order = order[len(group) :]
        return [answers[index] for index in range(len(encoded))]

    def log_prob(self, prompt: Prompt, completion: str) -> float:
        """The log-probability of the completion as a whole answer: the sum over its tokens and the closing one."""
        text = self._text(prompt, completion)
        batch = pack([TokenSequence.of(self._prompt_ids(text), self._prompter.answer_ids([text])[0])])
        with torch.no_grad():
            return -float(Network(self.model, self.model.dtype, self.model.device).loss(batch))

    def _text(self, prompt: Prompt, answer: str | None = None) -> Text:
        return self._format.text(Row(dict(prompt), TYPED) if isinstance(prompt, Mapping) else prompt, answer)

    def _prompt_ids(self, text: Text) -> list[int]:
        if not (ids := self._prompter.prompt_ids([text])[0]):
            raise InputError("The prompt is empty, and this model has no token to start from.")
        return ids

    def _answers(self, prompts: list[list[int]], max_new_tokens: int, options: dict[str, Any]) -> list[str]:
        width = max(map(len, prompts))
        # Padded with its own first token, so that a penalty on repetition sees nothing new.
        ids = torch.tensor(
            [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=self.model.device
        )
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
        settings = {"do_sample": False, "eos_token_id": self._stop_ids, "pad_token_id": self._stop_ids[0]} | options
        if "attention_mask" in signature(self.model.forward).parameters:
            settings["attention_mask"] = mask
        rows = self.model.generate(input_ids=ids, max_new_tokens=max_new_tokens, **settings)
        answers = []
        for prompt, row in zip(prompts, rows[:, width:].tolist(), strict=True):
            end = next((place for place, id_ in enumerate(row) if id_ in self._stop_ids), len(row))
            answers.append(self._prompter.decode(row[:end], after=prompt))
        return answers


def load(run: str | PathLike[str], *, precision: Precision | None = None) -> TunedModel:
    """Open a run folder, a checkpoint or an exported folder.

    The model goes to the first GPU in the precision that it was trained in, or stays on the CPU in fp32.
    """
    return open_tuned(Trained.find(Path(run)), precision)


def open_tuned(trained: Trained, precision: Precision | None = None) -> TunedModel:
    device = device_for(Place())
    dtype = DTYPES[precision or (trained.description.precision if device.type == "cuda" else "fp32")]
    source = trained.source()
    model = trained.load(source, dtype)
    for parameter in model.parameters():  # not model.to(dtype), which would round the rotary frequencies too
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    return TunedModel(model.to(device), source.tokenizer, trained.description)
