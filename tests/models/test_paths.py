"""Every path gives the stock model's loss and gradients."""

import json
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher import InputError, load
from launcher.data.batch import pack
from launcher.data.example import Example, Origin, TokenSequence
from launcher.models.network import Network
from launcher.models.paths import PackedPath
from launcher.models.probe import Probe, probe_batch
from launcher.plan.kernels import Kernels
from tests.support import oracle, tiny
from tests.support.trees import prefix_trees

CPU = torch.device("cpu")


@cache
def stock_and_packed(name):
    network = Network(tiny.make_model(name), torch.float32, CPU)
    network.take(PackedPath(network.family))
    return tiny.make_model(name), network


@pytest.mark.parametrize("name", [*tiny.PACKED, "granite", "mixtral"])
@settings(max_examples=8)
@given(sequences=prefix_trees())
def test_packed_loss_and_gradients_equal_the_stock_models(name, sequences):
    stock, network = stock_and_packed(name)
    batch = pack(sequences)
    loss, expected = network.loss(batch) / len(batch.target_labels), oracle.sequence_loss(stock, sequences)
    torch.testing.assert_close(loss, expected, rtol=0, atol=1e-5)
    gradients = [torch.autograd.grad(value, list(m.parameters())) for value, m in ((loss, network), (expected, stock))]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt2"])
@given(first=st.lists(st.integers(4, 99), min_size=2, max_size=30))
def test_a_neighbour_changes_nothing_and_windows_hold(name, first):
    stock, network = stock_and_packed(name)
    second = list(range(100, 120))
    batch = pack([TokenSequence.of([], first), TokenSequence.of([], second)])
    assert batch.positions.tolist() == [*range(len(first) - 1), *range(19)]
    assert batch.target_labels.tolist() == first[1:] + second[1:]
    found = network.logits(batch)[batch.target_sequences == 1]
    torch.testing.assert_close(found, stock(torch.tensor([second])).logits[0, :-1], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "packing"),
    [
        *[(name, "packed") for name in (*tiny.PACKED, "mixtral", "qwen2_moe")],
        *[(name, "padded") for name in ("bloom", "remote", "mamba")],
    ],
)
def test_each_family_trains_as_peft_does_and_its_export_loads_there(jobs, model_folder, tmp_path, name, packing):
    base, rows = model_folder(name), tiny.make_rows(9)
    # PEFT would adapt the stacked experts too, and refuses some of Mamba's layers.
    targets = {"mixtral": ["q_proj", "o_proj"], "qwen2_moe": ["q_proj", "o_proj"], "mamba": ["in_proj", "x_proj"]}
    start = oracle.random_adapter(base, tmp_path / "start", target_modules=targets.get(name, "all-linear"))
    run = jobs.run(jobs.spec(name, method={"init_from": start}))
    assert json.loads((run / "plan.json").read_text())["packing"] == packing

    expected, examples = oracle.peft_model(base, start, trainable=True), oracle.encode(base, rows)
    oracle.assert_curve(run, oracle.plain_loop(expected, examples, steps=3, batch_size=4, lr=1e-3))
    for model in (oracle.peft_model(base, run / "adapter"), load(run).model):
        found = oracle.answer_logits(model, examples)
        torch.testing.assert_close(found, oracle.answer_logits(expected, examples), rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "mamba", "falcon"])
def test_the_default_targets_export_to_peft(jobs, model_folder, name):
    run = jobs.run(jobs.spec(name, optimizer={"lr": 1e-2}))
    examples = oracle.encode(model_folder(name), tiny.make_rows(3))
    found = oracle.answer_logits(oracle.peft_model(model_folder(name), run / "adapter"), examples)
    torch.testing.assert_close(found, oracle.answer_logits(load(run).model, examples), rtol=0, atol=1e-4)
    assert all(tensor.any() for tensor in oracle.result_tensors(run).values())


def probed(model, dtype=torch.float32):
    network = Network(model.to(dtype), dtype, CPU)
    example = Example((TokenSequence.of(list(range(5, 20)), [30, 31, 32]),), Origin("test", 1))
    reason = Probe(network, network, probe_batch(example.sequences[0], network.family)).choose_path("packed", Kernels())
    return network.path.packing, reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*tiny.PACKED, "mixtral"])
def test_the_probe_accepts_what_packs_exactly(name, dtype):
    assert probed(tiny.make_model(name), dtype) == ("packed", None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_notices_a_slight_leak_between_neighbours(dtype):
    model = tiny.make_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x + 0.02 * F.pad(x, (0, 0, 1, -1)))
    packing, reason = probed(model, dtype)
    assert packing == "padded"
    assert "differs from the stock model" in reason


def test_a_model_that_mixes_the_rows_of_a_batch_runs_one_sequence_at_a_time():
    model = tiny.make_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x + x.mean(0, keepdim=True) * (x.shape[1] < 20))
    assert probed(model)[0] == "single"


def test_the_plan_says_why_a_state_space_model_is_padded(jobs, zerolora):
    plan = json.loads(zerolora("plan", jobs.file(jobs.spec("mamba")), "--json").stdout)
    assert plan["packing"] == "padded"
    assert "cannot be packed" in plan["reasons"]["packing"]
    with pytest.raises(InputError, match=r"train\.packing"):
        jobs.run(jobs.spec("mamba", train={"packing": "packed"}))


def test_positions_that_depend_on_the_longest_example_are_never_mixed(jobs, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    base = tiny.save_model(tmp_path / "long", "phi3", rope_parameters=rope, original_max_position_embeddings=16)
    rows = tiny.make_rows(4)
    expected = oracle.mean_loss(oracle.stock_model(base), oracle.encode(base, rows))
    assert oracle.metrics(jobs.run(jobs.spec(base, rows)))[0]["train/loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(InputError, match="sees later tokens"):
        probed(tiny.make_model("llama", is_causal=False))


def test_scores_too_large_for_half_precision_are_computed_in_fp32():
    def distance(network):
        batch = pack([TokenSequence.of([], list(range(40, 100)))])
        exact = network.exact_logits(batch)
        return (network(lambda network: network.logits(batch)) - exact).norm() / exact.norm()

    model = tiny.make_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e30})
    for layer in model.model.layers:  # as in Qwen2: a large bias where the positions barely turn
        layer.self_attn.q_proj.bias.data[3::8] = 10
        layer.self_attn.k_proj.bias.data[3::8] = 100
        layer.self_attn.k_proj.weight.data[3::8] = 0
    model.bfloat16().set_attn_implementation("sdpa")
    network = Network(model, torch.bfloat16, CPU)
    stock = distance(network)
    example = Example((TokenSequence.of(list(range(5, 20)), [30, 31, 32]),), Origin("test", 1))
    Probe(network, network, probe_batch(example.sequences[0], network.family)).choose_path("packed", Kernels())
    assert network.path.kernels.wide_scores
    assert distance(network) < 2 * stock
