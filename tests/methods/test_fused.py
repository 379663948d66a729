"""The fused block gives the gradients of peft on the stock model."""

import json
from dataclasses import replace

import peft
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher import InputError
from launcher.data.batch import pack
from launcher.data.example import Example, Origin, TokenSequence
from launcher.methods.fused import FusedPath, can_fuse
from launcher.methods.lora import Lora
from launcher.methods.lora_layer import lora_layers
from launcher.methods.setup import Setup
from launcher.models.families import family_of
from launcher.models.network import Network
from launcher.models.paths import PackedPath
from launcher.models.probe import Probe, probe_batch
from launcher.plan.kernels import Kernels
from launcher.spec.methods import LoraSpec
from tests.support import oracle, tiny
from tests.support.devices import DEVICES, flash_kernels
from tests.support.oracle import sequence_loss
from tests.support.trees import prefix_trees

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3", "phi3"]
SEQUENCES = [TokenSequence.of([*range(5, 25), *range(30 + n % 2, 50)], list(range(60 + n, 90))) for n in range(5)]
ALIGNED = {"hidden_size": 64, "intermediate_size": 96}  # for flash attention and FP8


def ours(name, dtype=torch.float32, device="cpu", changes=None, **lora):
    model = tiny.make_model(name, **(changes or {})).to(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().to(dtype)  # the same values in every precision
    Lora(LoraSpec(r=4, **lora)).apply(family_of(model), Setup())
    for layer in lora_layers(model).values():
        layer.lora_B.data.normal_(std=0.01)
    return Network(model.to(device), dtype, torch.device(device))


def gradient(loss, model):
    parameters = sorted((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [p for _, p in parameters])])


def peft_gradient(name, network, sequences, dtype=torch.float32, changes=None):
    stock, layers = tiny.make_model(name, **(changes or {})), lora_layers(network.model)
    for parameter in stock.parameters():
        parameter.data = parameter.data.bfloat16().to(dtype)
    model = peft.get_peft_model(stock, peft.LoraConfig(r=4, lora_alpha=32, target_modules=list(layers))).to(
        network.device
    )
    state = {f"base_model.model.{n}.weight": p.data for n, p in network.model.named_parameters() if p.requires_grad}
    peft.set_peft_model_state_dict(model, state)
    with torch.autocast(network.device.type, dtype, enabled=dtype != torch.float32):
        loss = sequence_loss(model, sequences)
    return loss.item(), gradient(loss, model)


def our_gradient(network, sequences, kernels=None):
    if kernels:
        network.take(FusedPath(network.family, kernels) if kernels.fused else PackedPath(network.family, kernels))
        network.path.settle()
    batch = pack(sequences)
    loss = network(lambda network: network.loss(batch)) / len(batch.target_labels)
    return loss.item(), gradient(loss, network.model)


def assert_same(found, expected, tolerance=1e-4):
    assert found[0] == pytest.approx(expected[0], abs=tolerance)
    assert (found[1] - expected[1]).norm() <= tolerance * expected[1].norm()


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=8)
@given(
    sequences=prefix_trees(most_sequences=10),
    kernels=st.builds(
        Kernels,
        fused=st.just(True),
        matrices=st.sampled_from(["blocked", "plain"]),
        piece_tokens=st.sampled_from([5, 20, None]),
        recompute_layers=st.integers(0, 2),
    ),
)
def test_fp32_gradients_equal_pefts_on_random_trees(name, sequences, kernels):
    network = ours(name)
    expected = peft_gradient(name, network, sequences)
    assert_same(our_gradient(network, sequences, kernels), expected)


@pytest.mark.parametrize(
    "lora",
    [{"targets": ["q_proj", "v_proj"]}, {"targets": ["k_proj", "up_proj"], "layers": "1"}, {"targets": "down_proj"}],
    ids=str,
)
def test_some_targets_only(lora):
    network = ours("qwen2", **lora)
    expected = peft_gradient("qwen2", network, SEQUENCES)
    assert_same(our_gradient(network, SEQUENCES, Kernels(True, matrices="blocked", piece_tokens=10)), expected)


@pytest.mark.parametrize(
    ("name", "changes", "lora"),
    [
        ("phi3", {"partial_rotary_factor": 0.5}, {"enable_lora": [True, False, True]}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"modules_to_save": ["embed_tokens", "model.norm"]}),
        ("llama_tied", {}, {"targets": ["all-linear", "lm_head"]}),
    ],
)
def test_further_forms_equal_the_general_path(name, changes, lora):
    network = ours(name, changes=changes, **lora)
    expected = our_gradient(network, SEQUENCES)  # each sequence alone through the stock layers
    assert_same(our_gradient(network, SEQUENCES, Kernels(True, matrices="blocked", piece_tokens=10)), expected)


def test_the_gradient_under_dropout_is_that_of_the_loss_under_the_same_masks():
    network = ours("llama", dropout=0.3).train()
    network.take(FusedPath(network.family, Kernels(True, piece_tokens=10, recompute_layers=1)))

    def seeded():
        torch.manual_seed(3)
        return our_gradient(network, SEQUENCES)

    loss, slope = seeded()
    assert abs(loss - our_gradient(network, SEQUENCES)[0]) > 1e-4
    parameters = [p for _, p in sorted((n, p) for n, p in network.model.named_parameters() if p.requires_grad)]
    start, losses = torch.nn.utils.parameters_to_vector(parameters), []
    for step in (1e-3, -1e-3):
        torch.nn.utils.vector_to_parameters(start + step * F.normalize(slope, dim=0), parameters)
        losses.append(seeded()[0])
    assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(slope.norm().item(), rel=5e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_bf16_is_within_twice_the_stock_models_own_rounding(name, fused, device):
    changes = ALIGNED | {"head_dim": 16}
    network = ours(name, torch.bfloat16, device, changes)
    exact, stock = (
        peft_gradient(name, network, SEQUENCES, dtype, changes)[1] for dtype in (torch.float32, torch.bfloat16)
    )
    cpu = Kernels(
        fused, matrices="blocked" if torch.ops.mkldnn._is_mkldnn_bf16_supported() else "plain", piece_tokens=40
    )
    found = our_gradient(network, SEQUENCES, cpu if device == "cpu" else Kernels(fused, flash=True, triton=fused))[1]
    assert (found - exact).norm() <= 2 * (stock - exact).norm()


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_is_close_in_training_and_off_in_scoring(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("no FP8 units")
    network = ours("llama", torch.bfloat16, device, ALIGNED | {"initializer_range": 0.05})
    kernels = Kernels(True, triton=device == "cuda")
    expected = our_gradient(network, SEQUENCES, kernels)
    with torch.no_grad():
        scored = network.loss(pack(SEQUENCES))
    found = our_gradient(network, SEQUENCES, replace(kernels, matrices="fp8"))
    assert 0.02 < (found[1] - expected[1]).norm() / expected[1].norm() < 0.2
    with torch.no_grad():
        assert network.loss(pack(SEQUENCES)) == scored


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "changes", "lora"),
    [
        *((name, {}, {}) for name in ("qwen3", "gemma2", "gemma3")),
        ("phi3", {"partial_rotary_factor": 0.5}, {}),
        ("llama", {"intermediate_size": 530, "mlp_bias": True}, {}),
        ("qwen2", {}, {"targets": ["up_proj", "down_proj"]}),
        ("mistral", {}, {"targets": ["q_proj", "gate_proj", "up_proj"]}),
    ],
)
def test_triton_kernels_give_pefts_gradients(device, name, changes, lora):
    network = ours(name, device=device, changes=changes, **lora)
    expected = peft_gradient(name, network, SEQUENCES, changes=changes)
    assert_same(our_gradient(network, SEQUENCES, Kernels(True, triton=True)), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_replayed_passes_of_several_sizes_equal_eager_ones_while_the_weights_change(monkeypatch, device, name):
    if device == "cpu":  # which has no graphs, and fills up rows all the same
        monkeypatch.setattr("launcher.methods.fused.Replays", lambda *_: lambda _, function, *inputs: function(*inputs))
    network = ours(name, torch.float16, device, ALIGNED | {"head_dim": 16}, modules_to_save="embed_tokens")
    kernels = Kernels(True, flash=True, triton=device == "cuda")
    paths = [FusedPath(network.family, replace(kernels, graph_tokens=n, graph_bytes=1 << 24)) for n in (0, 1000)]
    unshared = [TokenSequence.of([n], list(range(40, 60 + n))) for n in range(3)]
    for sequences in [SEQUENCES, SEQUENCES[:2], unshared, SEQUENCES[1:], unshared[::-1], SEQUENCES]:
        results = []
        for path in paths:
            network.take(path)
            with flash_kernels(device):
                results.append(our_gradient(network, sequences))
            path.settle()  # as the probe does after its recording
        assert_same(*results, 0.01)
        for layer in lora_layers(network.model).values():
            layer.lora_B.data.normal_(std=0.01)


@pytest.mark.gpu
def test_two_passes_before_one_backward_pass_do_not_share_a_recording():
    network, results = ours("llama", torch.float16, "cuda", ALIGNED), []
    for tokens in (0, 1000):
        network.take(FusedPath(network.family, Kernels(True, flash=True, triton=True, graph_tokens=tokens)))
        loss = sum(network(lambda network, n=n: network.loss(pack(SEQUENCES[n : n + 2]))) for n in range(2)) / 100
        results.append((loss.item(), gradient(loss, network.model)))
    assert_same(*results, 0.01)


@pytest.mark.gpu
def test_a_replayed_pass_draws_its_dropout_from_the_seed():
    network, losses = ours("llama", torch.float16, "cuda", ALIGNED, dropout=0.5).train(), []
    assert probed(network, Kernels(True, flash=True, triton=True, graph_tokens=1000))[1].graph_tokens
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        losses.append(our_gradient(network, SEQUENCES)[0])
    assert losses[0] == losses[2] != losses[1]


def probed(network, kernels):
    example = Example((SEQUENCES[0],), Origin("test", 1))
    Probe(network, network, probe_batch(example.sequences[0], network.family)).choose_path("packed", kernels, FusedPath)
    return network.path.name, network.path.kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_probe_accepts_the_fused_block(name, dtype):
    assert probed(ours(name, dtype), Kernels(True))[0] == "fused"


def test_the_probe_falls_back_when_a_kernel_fails_or_disagrees(monkeypatch):
    if not torch.cuda.is_available():  # the flash kernel then really fails
        assert probed(ours("llama", torch.bfloat16), Kernels(True, flash=True)) == ("fused", Kernels(True))

    network = ours("llama")
    network.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 1.05 * output)
    assert probed(network, Kernels(True, matrices="blocked"))[0] == "packed"
    assert our_gradient(network, SEQUENCES)[1].isfinite().all()

    monkeypatch.setattr(
        "launcher.ops.elementwise._Rotate.backward", staticmethod(lambda _, outer: (outer, None, None, None))
    )
    assert probed(ours("llama"), Kernels(True))[0] == "packed"
    with pytest.raises(InputError, match="FP8"):
        probed(ours("llama"), Kernels(True, matrices="fp8"))


@pytest.mark.parametrize("device", DEVICES)
def test_the_probe_sees_a_kernels_fault_that_a_new_adapter_would_hide(monkeypatch, device):
    from launcher.ops.gpu.gated import Gated

    network, backward = ours("qwen3", device=device), Gated.backward
    for layer in lora_layers(network.model).values():
        layer.lora_B.data.zero_()
    assert probed(network, Kernels(True, triton=True)) == ("fused", Kernels(True, triton=True))
    monkeypatch.setattr(Gated, "backward", staticmethod(lambda ctx, outer, low: backward(ctx, outer, 0 * low)))
    assert probed(network, Kernels(True, triton=True)) == ("fused", Kernels(True))


def test_trainable_norms_and_other_families_keep_the_general_path():
    assert not can_fuse(ours("llama", modules_to_save="input_layernorm").family)
    assert not can_fuse(ours("gpt2").family)


@pytest.mark.parametrize("device", DEVICES)
def test_a_job_takes_the_fused_path_and_ends_as_it_does_without(jobs, device):
    if (device == "cuda") != torch.cuda.is_available():
        pytest.skip("a job takes the GPU where there is one")
    spec = jobs.spec(rows=tiny.make_rows(60), train={"batch_size": 60, "epochs": 3})
    runs = [jobs.run(spec), jobs.run(jobs.elsewhere(spec, train={"fused": False}))]
    assert [json.loads((run / "run_report.json").read_text())["path"] for run in runs] == ["fused", "packed"]
    oracle.assert_curve(runs[0], [(m["train/loss"], m["train/grad_norm"]) for m in oracle.metrics(runs[1])], 1e-5)
