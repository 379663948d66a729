"""Attention and the loss against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.data.batch import pack
from launcher.data.example import TokenSequence
from launcher.ops import attention
from launcher.ops.attention import AttentionOptions, tree_attention
from launcher.ops.flash import flash_attention, lengths_of
from launcher.ops.loss import LogitTransform, cross_entropy_sum
from launcher.ops.replay import bucket
from launcher.ops.tree import indices
from launcher.plan.kernels import Kernels
from tests.support.devices import DEVICES, flash_kernels
from tests.support.trees import prefix_trees

WINDOWS = st.sampled_from([None, 1, 2, 7, 130, 200])


def inputs_for(batch, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return [
        torch.randn(len(batch.tokens), heads, 16, dtype=dtype, device=device, requires_grad=True) for heads in (4, 2, 2)
    ]


def dense_attention(query, key, value, batch, options):
    """One mask over all slots: a slot sees those on its path that are no deeper, and within the window."""
    mask = torch.zeros(len(query), len(query), dtype=torch.bool)
    for branch in batch.tree.branches:
        mask[branch.slots, indices(branch.path)] = True
    behind = batch.positions[:, None] - batch.positions
    mask &= (behind >= 0) & (behind < (options.window or len(query)))
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) * options.scale
    scores = torch.tanh(scores / options.softcap) * options.softcap if options.softcap else scores
    weights = scores.masked_fill(~mask.to(query.device), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(2, 1))


def assert_same_with_gradients(found, expected, inputs, tolerance=1e-5):
    outer = torch.randn_like(expected)
    results = [[x.double(), *torch.autograd.grad(x, inputs, outer.to(x.dtype))] for x in (found, expected)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@given(prefix_trees(most_new=300), WINDOWS, st.sampled_from([None, 1.5]), st.sampled_from([0, 1024]))
def test_blocked_attention_equals_one_dense_mask(sequences, window, softcap, kept):
    batch, options = pack(sequences), AttentionOptions(0.3, window, softcap)
    inputs = inputs_for(batch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(attention.MOST_KEYS_KEPT, "cpu", kept)
        found = tree_attention(*inputs, batch.tree, options)
    assert_same_with_gradients(found, dense_attention(*inputs, batch, options), inputs)


def test_attention_dropout_uses_one_mask_in_both_passes():
    batch = pack([TokenSequence.of([], range_) for range_ in (list(range(7)), [0, 1, 2, 3, 9, 9])])

    def seeded(*inputs):
        torch.manual_seed(1)
        return tree_attention(*inputs, batch.tree, AttentionOptions(0.3, dropout=0.4))

    assert torch.autograd.gradcheck(seeded, inputs_for(batch), atol=1e-5, fast_mode=True)


def test_what_attention_keeps_grows_linearly():
    def kept_bytes(length):
        batch, sizes = pack([TokenSequence.of([], [1] * (length + 1))]), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
            tree_attention(*inputs_for(batch, torch.float32), batch.tree, AttentionOptions(0.3))
        return sum(sizes)

    assert kept_bytes(4096) <= 2 * kept_bytes(2048)


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=15)
@given(sequences=prefix_trees(most_new=300), window=WINDOWS, filled=st.booleans())
def test_flash_attention_also_on_a_row_that_is_filled_up(device, sequences, window, filled):
    batch = pack(sequences)
    inputs, slots = inputs_for(batch, torch.float16, device), len(batch.tokens)
    lengths = lengths_of(batch.tree, torch.device(device), bucket(slots) if filled else None)
    rows = [F.pad(x, (0, 0, 0, 0, 0, (bucket(slots) - slots) * filled), value=1) for x in inputs]
    expected = dense_attention(*(x.double() for x in inputs), batch, AttentionOptions(0.25, window))
    with flash_kernels(device):
        found = flash_attention(*rows, lengths, 0.25, window, causal=True)
        assert found.isfinite().all()
        assert_same_with_gradients(found[:slots], expected, inputs, 2e-2)


@pytest.mark.parametrize("device", DEVICES)
def test_long_rows_of_one_length_attend_as_a_batch(device):
    batch = pack(TokenSequence.of([], [first] * 1026) for first in range(2))
    inputs, options = inputs_for(batch, torch.float16, device), AttentionOptions(0.25)
    found = tree_attention(*inputs, batch.tree, options, Kernels(flash=True))
    assert_same_with_gradients(found, dense_attention(*(x.double() for x in inputs), batch, options), inputs, 2e-2)


@pytest.mark.gpu
@settings(max_examples=10)
@given(prefix_trees(most_new=300), WINDOWS, st.booleans())
def test_attention_on_a_gpu(sequences, window, flash):
    batch, options = pack(sequences), AttentionOptions(0.25, window)
    inputs = inputs_for(batch, torch.float16, "cuda")
    expected = dense_attention(*(x.double() for x in inputs), batch, options)
    assert_same_with_gradients(
        tree_attention(*inputs, batch.tree, options, Kernels(flash=flash)), expected, inputs, 2e-2
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("targets", "words", "triton"), [(1, 50, False), (17, 50, False), (1100, 50, False), (9, 9001, True)]
)
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 3.0), LogitTransform(40.0)], ids=str)
def test_the_chunked_loss_equals_cross_entropy(device, targets, words, triton, transform):
    torch.manual_seed(0)
    shapes = [(targets, 8), (words, 8), (targets, 2), (words, 2), (words,)]
    x, weight, low, up, bias = inputs = [torch.randn(shape, requires_grad=True, device=device) for shape in shapes]
    labels = torch.randint(words, (targets,), device=device)
    found = cross_entropy_sum([(x, weight), (low, up)], bias, labels, transform, torch.float32, triton=triton) / targets
    expected = F.cross_entropy(transform(x @ weight.T + low @ up.T + bias), labels)
    assert_same_with_gradients(found, expected, inputs, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("slots", "width", "rank"), [(1100, 8960, 16), (77, 1000, 8), (600, 2048, 32), (600, 2048, 64)]
)
def test_the_ffn_kernel_in_bf16_at_real_sizes(slots, width, rank):
    from launcher.ops.gpu.gated import Gated

    torch.manual_seed(0)
    shapes = [(slots, 2 * width), (slots, 2 * rank), (2 * width, rank), (rank, width)]
    inputs = [(torch.randn(shape, device="cuda") / 2).bfloat16().requires_grad_() for shape in shapes]
    joined, lows, ups, down = (x.double() for x in inputs)
    gate, value = (
        x + low @ up.T for x, low, up in zip(joined.chunk(2, 1), lows.chunk(2, 1), ups.chunk(2), strict=True)
    )
    expected = [inner := F.silu(gate) * value, inner @ down.T]
    outers = [torch.randn_like(x).bfloat16() for x in expected]
    results = [
        [*outputs, *torch.autograd.grad(outputs, inputs, [outer.to(outputs[0]) for outer in outers])]
        for outputs in (Gated.apply(*inputs, "silu"), expected)
    ]
    assert max((a - b).double().norm() / b.double().norm() for a, b in zip(*results, strict=True)) < 0.01


@given(st.integers(1, 100_000))
def test_buckets_waste_little(slots):
    assert slots <= bucket(slots) == bucket(bucket(slots)) < max(slots + 64, 1.125 * slots + 1)
