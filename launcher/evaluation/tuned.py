"""A trained model, ready for use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from launcher.data.batch import pack
from launcher.data.chat_template import Text
from launcher.data.cutting import Cutter
from launcher.data.example import Example, TokenSequence
from launcher.data.formats import restore_format
from launcher.data.formats.base import TYPED
from launcher.data.prompter import Prompter
from launcher.data.rows import Row
from launcher.engine.device import describe_hardware, device_for
from launcher.errors import InputError
from launcher.evaluation.generation import STOCK_ROWS, Ids, Limit, generate, stock_answers
from launcher.evaluation.runner import Runner
from launcher.export.description import Description
from launcher.export.trained import Trained
from launcher.methods import make_method
from launcher.models import paths
from launcher.models.network import Network
from launcher.models.precision import DTYPES
from launcher.models.probe import Probe, probe_batch
from launcher.models.source import context_of
from launcher.plan.kernels import Kernels
from launcher.plan.layouts import FAST_PASS_TOKENS
from launcher.spawn.environment import Place
from launcher.spec.job import Precision

Prompt = str | Mapping[str, Any] | Sequence[Mapping[str, Any]] | Row
"""Text, the columns of a row like those that were trained on, or the messages of a conversation."""
FEWEST_FOR_PROBE = 4  # fewer prompts do not repay the search for a faster path


class TunedModel:
    """Prompts are put in the form that was trained: a chat turn, a template, or verbatim."""

    def __init__(self, model: Any, tokenizer: Any, description: Description) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._prompter = Prompter(tokenizer, description.model.template_date)
        self.format = restore_format(description.form, self._prompter)
        self._method = make_method(description.method)
        self._stop_ids: list[int] = description.generation_config(model).eos_token_id
        self._fastest: tuple[type[paths.Path], Kernels] | None = None

    def generate(self, prompt: Prompt, max_new_tokens: int = 256, **options: Any) -> str:
        """The answer alone. It is greedy, unless `options` for the `generate` of transformers say otherwise."""
        return self.generate_many([prompt], max_new_tokens, **options)[0]

    def generate_many(self, prompts: Sequence[Prompt], max_new_tokens: int = 256, **options: Any) -> list[str]:
        encoded = [self._prompt_ids(self._text(prompt)) for prompt in prompts]
        if options or len(prompts) < FEWEST_FOR_PROBE:
            limit = Limit(self._stop_ids, max_new_tokens, context_of(self.model.config))
            order = sorted(range(len(encoded)), key=lambda index: len(encoded[index]))
            found: dict[int, Ids] = {}
            for group in (order[start : start + STOCK_ROWS] for start in range(0, len(order), STOCK_ROWS)):
                found |= dict(
                    zip(group, stock_answers(self.model, [encoded[i] for i in group], limit, options), strict=True)
                )
            answers = [found[index] for index in range(len(encoded))]
        else:
            with self._runner(encoded[0]) as runner:
                answers = generate(runner, encoded, self._stop_ids, max_new_tokens)
        return [self._prompter.decode(answer, after=prompt) for prompt, answer in zip(encoded, answers, strict=True)]

    def log_prob(self, prompt: Prompt, completion: str) -> float:
        """The log-probability of the completion as a whole answer: the sum over its tokens and the closing one."""
        text = self._text(prompt, completion)
        batch = pack([TokenSequence.of(self._prompt_ids(text), self._prompter.answer_ids(text))])
        with torch.no_grad():
            return -float(Network(self.model, self.model.dtype, self.model.device).loss(batch))

    @contextmanager
    def _runner(self, sample: Ids) -> Iterator[Runner]:
        """On the fastest path that leaves `model` as callable as it was."""
        network = Network(self.model, self.model.dtype, self.model.device)
        family, device = network.family, network.device
        try:
            if self._fastest:
                network.take(self._fastest[0](family, self._fastest[1]))
            else:
                batch = probe_batch(Example((TokenSequence.of([], 2 * sample),), TYPED), family.config.vocab_size)
                flash = describe_hardware(device, 1, 1).has_flash and network.dtype != torch.float32
                best = (family.packing_limit(0) or ("packed",))[0]
                probe = Probe(network, network, batch, training=False)
                probe.choose_path(best, Kernels(True, flash=flash), self._method.fused_path(family))
                self._fastest = type(network.path), network.path.kernels
            yield Runner(network, network, Cutter(network.path.packing, 2 * FAST_PASS_TOKENS[device.type]))
        finally:
            network.take(paths.SinglePath(family))

    def _text(self, prompt: Prompt, answer: str | None = None) -> Text:
        if isinstance(prompt, str | Row):
            return self.format.text(prompt, answer)
        if isinstance(prompt, Mapping):
            return self.format.text(Row(dict(prompt), TYPED), answer)
        if not self.format.chat:
            raise InputError("This model was not trained on a chat template, so it takes no messages. Give it text.")
        row = Row({"messages": [dict(message) for message in prompt]}, TYPED)
        return restore_format({"format": "chat"}, self._prompter).text(row, answer)

    def _prompt_ids(self, text: Text) -> Ids:
        if not (ids := self._prompter.prompt_ids(text)):
            raise InputError("The prompt is empty, and this model has no token to start from.")
        return ids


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
