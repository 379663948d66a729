"""Making summaries with a trained model, storing them, and having the model read one."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from launcher.errors import InputError
from launcher.evaluation.runner import Runner
from launcher.export.peft import read_tensors
from launcher.export.whole_model import tensor_digest
from launcher.files import drafting
from launcher.methods.prompt import SoftPrompt
from launcher.methods.rooting import Rooting
from launcher.models.families import family_of
from launcher.models.network import Network
from launcher.models.positions import context_of
from launcher.models.summaries import SummaryTokens, summary_tokens
from launcher.objectives.segments import GrowingPrompt, Segment, extended_prompt, read_segments
from launcher.spec.objectives import AutoCompressorSpec

log = logging.getLogger(__name__)

KEY, MAKER = "summary", "made_by"


def tokens_of(model: Any) -> SummaryTokens:
    if not (tokens := summary_tokens(model)):
        raise InputError('This model has no summary tokens. Train one with objective.type "autocompressor".')
    return tokens


def maker(model: Any) -> str:
    """The summary tokens change in every step, and are the same in each export of a step, so they name the model."""
    return tensor_digest(tokens_of(model).weight.detach())


def checked(model: Any, summary: Any, origin: str = "summary") -> Tensor:
    width = tokens_of(model).weight.shape[1]
    if getattr(summary, MAKER, own := maker(model)) != own:
        raise InputError(f"{origin} was made by another model, and means nothing to this one. Compress the text again.")
    if not isinstance(summary, Tensor) or summary.shape[1:] != (width,) or not len(summary):
        raise InputError(f"{origin} must be a tensor of the shape [vectors, {width}], as compress gives.")
    return summary.detach().to(model.device, torch.float32)


def compress(runner: Runner, spec: AutoCompressorSpec, ids: Sequence[int], prompt: Tensor | None) -> Tensor:
    """The soft prompt for whatever follows `ids`."""
    model, start, lengths = runner.network.model, 0, cycle(spec.segment_lengths)
    growing = GrowingPrompt() if GrowingPrompt.suits(spec, runner.network) else None

    def summary_of(segment: Segment, network: Network) -> Tensor:
        if growing:
            return growing.summary(network, segment, prompt).float()
        return read_segments(network, [segment], [prompt])[1].float()

    with runner.passes() as forward:
        while own := ids[start : (start := start + next(lengths))]:
            segment = Segment(np.array(own), np.arange(0), np.arange(0), is_summarised=True)
            prompt = extended_prompt(spec, prompt, forward(partial(summary_of, segment)))
    assert prompt is not None
    if len(prompt) >= (context_of(model.config) or np.inf) and not tokens_of(model).learned_positions:
        log.warning("The summary has %d vectors, more than the model has positions. Answers may suffer.", len(prompt))
    setattr(prompt, MAKER, maker(model))
    return prompt


class _Summary(SoftPrompt):
    @property
    def positions(self) -> int:
        return 0  # the context limits the text alone, as it does in training


@contextmanager
def reading(model: Any, summary: Tensor | None) -> Iterator[None]:
    """Inside, the summary stands before every prompt, on any path."""
    with ExitStack() as stack:
        if summary is not None:
            root, decoder = _Summary(checked(model, summary), "decoder"), family_of(model).stacks["decoder"]
            hooks = Rooting(root.requires_grad_(False), "decoder", decoder.get_input_embeddings())
            model.root, tokens_of(model).shift = root, root.length
            stack.callback(delattr, model, "root")
            stack.callback(setattr, tokens_of(model), "shift", 0)
            stack.enter_context(decoder.register_forward_pre_hook(hooks.before, with_kwargs=True))
            stack.enter_context(decoder.register_forward_hook(hooks.after))
        yield


def write_summary(path: Path, summary: Tensor) -> None:
    with drafting(path) as draft:
        save_file({KEY: summary.cpu().contiguous()}, draft, {MAKER: getattr(summary, MAKER)})


def read_summary(path: Path, model: Any) -> Tensor:
    tensors, notes = read_tensors(path)
    if KEY not in tensors or MAKER not in notes:
        raise InputError(f"{path} is not a summary. Make one with `zerolora compress`.")
    setattr(tensors[KEY], MAKER, notes[MAKER])
    return checked(model, tensors[KEY], str(path))
