"""Tests that run on both devices. On a CPU, Triton's interpreter runs our kernels."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def _attended(query, key, value, starts, key_starts, longest, longest_key, *, scale, window_size_left, **_):
    sizes = starts.diff().tolist(), key_starts.diff().tolist()
    assert starts.dtype == key_starts.dtype == torch.int32
    assert max(sizes[0]) <= longest and max(sizes[1]) <= longest_key
    outputs, used = [], key_starts[-1]
    for q, k, v in zip(query.split(sizes[0]), key[:used].split(sizes[1]), value[:used].split(sizes[1]), strict=True):
        mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        mask = mask if window_size_left < 0 else mask.triu(len(k) - len(q) - window_size_left)
        states = (x.transpose(0, 1).float() for x in (q, k, v))
        outputs += [F.scaled_dot_product_attention(*states, mask, scale=scale, enable_gqa=True)] if len(q) else []
    return torch.cat(outputs, 1).transpose(0, 1).to(query.dtype).contiguous()


def _forward(*arguments, **settings):
    return _attended(*arguments[:7], **settings), *torch.empty(4, 0)


def _backward(outer, *arguments, **settings):
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in arguments[:3]]
        gradients = torch.autograd.grad(_attended(*inputs, *arguments[5:9], **settings), inputs, outer)
    for gradient in gradients[1:]:
        gradient[arguments[6][-1] :] = torch.nan  # which the kernel leaves unwritten
    return gradients


@contextmanager
def flash_kernels(device):
    """A CPU has none, so there plain PyTorch takes the same arguments. That tests the layout alone."""
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            patch.setattr(torch.ops.aten, "_flash_attention_forward", _forward, raising=False)
            patch.setattr(torch.ops.aten, "_flash_attention_backward", _backward, raising=False)
        yield
