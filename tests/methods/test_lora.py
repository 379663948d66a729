"""Which weights LoRA adapts, and how."""

import loralib
import pytest
import torch
from safetensors.torch import save_file

from launcher import InputError, load
from launcher.methods.lora import Lora
from launcher.methods.lora_layer import lora_layers
from launcher.methods.setup import Setup
from launcher.models.families import family_of
from launcher.spec.methods import LoraSpec
from tests.support import oracle, tiny


def adapted(model, **settings):
    Lora(LoraSpec(**settings)).apply(family_of(model), Setup())
    for layer in lora_layers(model).values():
        layer.lora_B.data.normal_()
    return model


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"targets": "q_proj"}, ["0.self_attn.q_proj", "1.self_attn.q_proj"]),
        ({"targets": ["*.1.mlp.[ud]*"]}, ["1.mlp.up_proj", "1.mlp.down_proj"]),
        ({"targets": r".*\.0\..*(k|v)_proj"}, ["0.self_attn.k_proj", "0.self_attn.v_proj"]),
        ({"targets": ["mlp.up_proj", "o_proj"], "layers": "1-1"}, ["1.self_attn.o_proj", "1.mlp.up_proj"]),
    ],
)
def test_targets_by_name_pattern_and_layer(settings, expected):
    assert list(lora_layers(adapted(tiny.make_model("llama"), **settings))) == [f"model.layers.{n}" for n in expected]


def test_frozen_weights_stay_bit_identical_through_train_and_eval():
    model = adapted(tiny.make_model("llama").bfloat16())
    model.train().eval().train()
    stock = tiny.make_model("llama").bfloat16().state_dict()
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in stock.items())
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert set(loralib.lora_state_dict(model)) == trainable


@pytest.mark.parametrize("part", [0, 1, 2])
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("gpt2", "c_attn"),
        ("phi3", "qkv_proj"),
        *[(name, "query_key_value") for name in ("gpt_neox", "bloom", "falcon", "remote")],
    ],
)
def test_enable_lora_changes_only_the_enabled_part_as_the_model_itself_splits_it(model_folder, name, target, part):
    def cached_keys_and_values(model):
        """Of the first layer. The remote model has no cache, so its own split is repeated here."""
        ids = torch.tensor([[5, 6, 7, 0, 8]])
        if name == "remote":
            block = model.transformer.layers[0]
            x = block.norm(model.transformer.word_embeddings(ids))
            return block.attention.query_key_value(x).unflatten(-1, (4, -1)).chunk(3, dim=-1)[1:]
        output = model(ids, use_cache=True)
        cache = next(value for value in output.values() if hasattr(value, "layers"))
        return cache.layers[0].keys, cache.layers[0].values

    stock = oracle.stock_model(model_folder(name))
    model = adapted(oracle.stock_model(model_folder(name)), targets=target, enable_lora=[n == part for n in range(3)])
    pairs = zip(cached_keys_and_values(model), cached_keys_and_values(stock), strict=True)
    changed = [(ours - theirs).abs() > 1e-5 for ours, theirs in pairs]
    assert [bool(c.any()) for c in changed] == [part == 1, part == 2]
    assert part == 0 or changed[part - 1].float().mean() > 0.99
    ids = torch.tensor([[5, 6, 7, 0, 8]])
    assert not torch.allclose(model(ids).logits, stock(ids).logits, atol=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "phi3", "gpt_neox", "remote"])
@pytest.mark.parametrize("flags", [[True, False, True], [True, True, True]], ids=["qv", "qkv"])
def test_a_pair_for_each_part_exports_to_peft_and_continues_from_there(jobs, model_folder, name, flags):
    spec = jobs.spec(name, method={"r": 3, "enable_lora": flags}, optimizer={"lr": 1e-2})
    run, examples = jobs.run(spec), oracle.encode(model_folder(name), tiny.make_rows(4))
    stock, ours = oracle.peft_model(model_folder(name), run / "adapter"), load(run).model
    torch.testing.assert_close(
        oracle.answer_logits(stock, examples), oracle.answer_logits(ours, examples), rtol=0, atol=1e-4
    )
    assert max(len(layer.lora_A) for layer in lora_layers(ours).values()) == 3 * sum(flags)
    continued = jobs.run(jobs.spec(name, method={"init_from": str(run)}))
    assert oracle.metrics(continued)[0]["train/loss"] == pytest.approx(
        oracle.mean_loss(stock, examples).item(), abs=1e-5
    )


@pytest.mark.parametrize("layout", ["merged", "split"])
def test_an_old_loralib_file_continues_on_thirds_as_loralib_computes_them(jobs, model_folder, tmp_path, layout):
    model, flags = oracle.stock_model(model_folder("remote")), [True, False, True]
    for block in model.transformer.layers:
        old = block.attention.query_key_value
        new = loralib.MergedLinear(32, 96, r=2, lora_alpha=6, enable_lora=flags, merge_weights=False)
        new.weight, new.bias = old.weight, old.bias
        new.lora_B.data.normal_(std=0.1)
        block.attention.query_key_value = new
    state = loralib.lora_state_dict(model)
    method = {"init_from": str(tmp_path / "old.pt"), "targets": "query_key_value", "enable_lora": flags}
    if layout == "split":
        state = {
            f"{key[:-7]}.model.linear_{part}.{key[-6:]}.default.weight": half
            for key, tensor in state.items()
            for part, half in zip("qv", tensor.chunk(2), strict=True)
        }
        del method["enable_lora"]
    torch.save(state, tmp_path / "old.pt")
    with pytest.raises(InputError, match=r"method\.alpha"):
        jobs.run(jobs.spec("remote", method=method))
    run = jobs.run(jobs.spec("remote", method=method | {"alpha": 6}))
    expected = oracle.mean_loss(model, oracle.encode(model_folder("remote"), tiny.make_rows(4)))
    assert oracle.metrics(run)[0]["train/loss"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"target_modules": ["q_proj"], "layers_to_transform": [1]},
        {"target_modules": r".*\.(q|up)_proj", "modules_to_save": ["norm", "lm_head"]},
        {"target_modules": ["v_proj", "lm_head", "not_in_this_model"]},
    ],
    ids=["rslora", "layers", "saved modules", "head"],
)
def test_a_peft_folder_brings_its_own_settings(jobs, model_folder, tmp_path, settings):
    start = oracle.random_adapter(model_folder("llama"), tmp_path / "start", **settings)
    model = oracle.peft_model(model_folder("llama"), start, trainable=True)
    expected = oracle.plain_loop(
        model, oracle.encode(model_folder("llama"), tiny.make_rows(9)), steps=3, batch_size=4, lr=1e-3
    )
    oracle.assert_curve(jobs.run(jobs.spec(method={"init_from": start}, stage=3), 2), expected)


@pytest.mark.parametrize(
    ("spoil", "method", "cause"),
    [
        (lambda t: {f"module.{key}": value for key, value in t.items()}, {}, r"does not train: module\.base_model"),
        (lambda t: {k.replace("model.layers", "model.model.layers"): v for k, v in t.items()}, {}, "missing keys"),
        (lambda t: dict(list(t.items())[1:]), {}, r"missing keys: model\.layers\.0\.mlp\.down_proj\.lora_A"),
        (lambda t: t, {"r": 8}, r"wrong shapes: .*lora_A is \[4, 45\], not \[8, 45\]"),
        (lambda t: t, {"alpha": 99}, "another scale"),
        (lambda t: t, {"targets": "q_proj"}, "does not train"),
    ],
    ids=["outer prefix", "inner prefix", "missing tensor", "another rank", "another alpha", "fewer targets"],
)
def test_an_adapter_that_does_not_fit_is_refused_with_its_keys(jobs, model_folder, tmp_path, spoil, method, cause):
    start = oracle.random_adapter(model_folder("llama"), tmp_path / "adapter")
    tensors = {key: tensor.clone() for key, tensor in oracle.result_tensors(tmp_path).items()}
    save_file(spoil(tensors), f"{start}/adapter_model.safetensors")
    with pytest.raises(InputError, match=cause):
        jobs.run(jobs.spec(method=method | {"init_from": start}))


def test_a_pickle_that_holds_code_is_not_run(jobs, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"a.lora_B": Touch()}, tmp_path / "bad.pt")
    with pytest.raises(InputError, match="not a file of named tensors"):
        jobs.run(jobs.spec(method={"init_from": str(tmp_path / "bad.pt")}))
    assert not (tmp_path / "ran").exists()
