"""The methods that PEFT lacks, against their formulas written out over a stock model, one row at a time."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from launcher.plan.kernels import Kernels
from tests.support import stock

FUSED = Kernels(True, matrices="blocked", piece_tokens=20)
# Within a layer: self-attention's output, the FFN's first and last layers, and the queries and values.
PLACES = {
    "llama": ("self_attn.o_proj", "mlp.gate_proj", "mlp.down_proj", "q_proj", "v_proj"),
    "bart": ("self_attn.out_proj", "fc1", "fc2", "q_proj", "v_proj"),
    "roberta": ("attention.output.dense", "intermediate.dense", "output.dense", "query", "value"),
    "t5": ("SelfAttention.o", "DenseReluDense.wi", "DenseReluDense.wo", "q", "v"),
}


class Written:
    """A stock model, and copies of our trainable values to write a method's formula with."""

    def __init__(self, folder, name, method):
        self.ours = stock.Ours(folder, name, method, kernels=FUSED)
        self.model, self.places = stock.model_of(folder, self.ours.labels).requires_grad_(False), PLACES[name]
        self.values = {key: value.detach().clone().requires_grad_() for key, value in self.ours.parameters.items()}
        for key in self.values.keys() & dict(self.model.named_parameters()).keys():
            owner, _, own = key.rpartition(".")
            self.values[key] = torch.nn.Parameter(self.values[key])
            setattr(self.model.get_submodule(owner), own, self.values[key])

    def modules(self, *ends):
        found = self.model.named_modules()
        return {key: module for key, module in found if key.endswith(tuple(f".{end}" for end in ends))}

    def linear(self, key, x):
        return F.linear(x, self.values[f"{key}.weight"], self.values[f"{key}.bias"])

    def gate(self, key, x, causal):
        each = self.linear(key, x).sigmoid()
        return each.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None] if causal else each.mean(1, keepdim=True)

    def add_bottlenecks(self, linear, activation, gated=False):
        def adapted(key, h):
            change = linear(f"{key}.after.up", activation(linear(f"{key}.after.down", h)))
            return h + change * (self.gate(f"{key}.after.gate", h, causal=True) if gated else 1)

        for key, module in self.modules(self.places[0], self.places[2]).items():
            module.register_forward_hook(lambda _, __, h, key=key: adapted(key, h))

    def add_lora(self, scale):
        for key, module in self.modules(*self.places[3:]).items():
            update = self.values[f"{key}.lora_B"], self.values[f"{key}.lora_A"]
            module.register_forward_hook(
                lambda _, x, y, key=key, update=update: y + scale(key, x[0]) * F.linear(x[0], update[0] @ update[1])
            )

    def prefix(self, kind):
        """`[layers, 2, length, key width]`"""
        own = {key.rpartition(".")[2]: value for key, value in self.values.items() if f"networks.{kind}." in key}
        flat = F.linear(torch.tanh(F.linear(own["table"], own["down"], own["down_bias"])), own["up"], own["up_bias"])
        return flat.view(len(flat), 2, 2, -1).permute(1, 2, 0, 3)

    def check(self):
        (expected := stock.mean_loss(self.model, self.ours.examples)).backward()
        assert self.ours.loss().item() == pytest.approx(expected.item(), abs=2e-5)
        for key, parameter in self.ours.parameters.items():
            torch.testing.assert_close(parameter.grad, self.values[key].grad, rtol=1e-3, atol=2e-5, msg=key)


@pytest.mark.parametrize("name", PLACES)
@pytest.mark.parametrize("method", ["adapter", "compacter", "parallel_adapter", "lora_adapter"])
def test_bottlenecks(model_folder, name, method):
    written = Written(model_folder(name), name, {"type": method, "reduction_factor": 7})
    values = written.values

    def kronecker(key, x):
        parts = zip(values["compacter_rules.weight"], values[f"{key}.left"], values[f"{key}.right"], strict=True)
        return x @ sum(torch.kron(a, torch.outer(s, t)) for a, s, t in parts) + values[f"{key}.bias"]

    if method == "parallel_adapter":
        inputs = []
        for module in written.modules(written.places[1]).values():
            module.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
        for key, module in written.modules(written.places[2]).items():
            if "attention" not in key:
                module.register_forward_hook(
                    lambda _, __, h, key=f"{key}.after": (
                        h + 4 * written.linear(f"{key}.up", written.linear(f"{key}.down", inputs.pop()).relu())
                    )
                )
    else:
        written.add_bottlenecks(*((kronecker, F.gelu) if method == "compacter" else (written.linear, F.silu)))
    if method == "lora_adapter":
        written.add_lora(lambda *_: 16 / 40)
    written.check()


@pytest.mark.parametrize("name", ["llama", "roberta"])
@pytest.mark.parametrize("method", ["embedding", "bitfit", "lm_head", "layer"])
def test_the_models_own_parameters(model_folder, name, method):
    written = Written(model_folder(name), name, method)
    for key in written.values.keys() - dict(written.model.named_parameters()).keys():
        assert key.endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias"))
        module = written.model.get_submodule(key.removesuffix(".bias"))
        module.register_forward_hook(lambda _, __, y, bias=written.values[key]: y + bias)
    written.check()


def with_prefix(written, length, states, share=lambda module: 1):
    """Attention with a prefix's keys and values first. `share` scales what those add to its output."""

    def attend(module, query, key, value, mask, scaling, position_bias=None, **_):
        own = (x.view(1, length, -1, query.shape[-1]).transpose(1, 2) for x in states(module))
        key, value = (torch.cat(pair, 2) for pair in zip(own, (key, value), strict=True))
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query @ key.mT * scaling
        if module.is_causal:
            scores = scores + torch.full(scores.shape[-2:], -torch.inf).triu(length + 1)
        weights = scores.softmax(-1)
        prefixed, rest = (weights[..., part] @ value[:, :, part] for part in (slice(length), slice(length, None)))
        return (prefixed * share(module) + rest).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("written_out", attend)
    written.model.set_attn_implementation("written_out")


def test_a_prefix_in_each_attention_of_an_encoder_decoder(model_folder):
    written = Written(model_folder("bart"), "bart", {"type": "prefix", "length": 3, "bottleneck": 5})
    names = {module: key for key, module in written.model.named_modules()}

    def states(module):
        kind = "decoder_cross" if "encoder_attn" in names[module] else names[module].split(".")[1]
        return written.prefix(kind)[int(names[module].split(".")[3])]

    with_prefix(written, 3, states)
    for side in (written.model.model.encoder, written.model.model.decoder):  # the prefix takes the first positions
        side.embed_positions.offset += 3
    written.check()


def test_unipelt_with_gates_that_see_only_earlier_tokens(model_folder):
    written = Written(model_folder("llama"), "llama", {"type": "unipelt", "r": 2, "length": 5, "bottleneck": 5})
    written.add_bottlenecks(written.linear, F.silu, gated=True)
    written.add_lora(lambda key, x: written.gate(f"{key}.gate", x, causal=True))
    shares = {}
    for key, module in written.modules("self_attn").items():

        def note(module, _, given, key=key):
            shares[module] = written.gate(f"{key}.o_proj.before.gate", given["hidden_states"], causal=True)

        module.register_forward_pre_hook(note, with_kwargs=True)
    with_prefix(written, 5, lambda module: written.prefix("decoder")[module.layer_idx], shares.get)
    written.model.model.register_forward_pre_hook(
        lambda _, args, given: (args, given | {"position_ids": 5 + torch.arange(given["input_ids"].shape[1])[None]}),
        with_kwargs=True,
    )
    written.check()
    assert written.ours.network.path.name == "packed"


@pytest.mark.parametrize("method", ["prompt", "prefix", "unipelt"])
def test_a_root_is_computed_once(model_folder, method):
    ours = stock.Ours(model_folder("llama"), "llama", {"type": method, "length": 9})
    ours.loss()
    slots = []
    ours.network.model.model.layers[0].register_forward_pre_hook(lambda _, x: slots.append(x[0].shape[:2]))
    ours.network.loss(ours.batch)
    [(rows, length)] = slots
    assert rows == 1
    assert length <= len(ours.batch.tokens) + 9
