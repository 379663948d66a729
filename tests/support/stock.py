"""Any kind of stock model on one unpadded row at a time, and changing a run's weights so that none is zero."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from launcher.data.batch import pack
from launcher.data.example import TokenSequence
from launcher.methods import make_method
from launcher.methods.setup import Setup
from launcher.models.families import family_of
from launcher.models.network import Network
from launcher.models.probe import Probe, probe_batch
from launcher.models.source import ModelSource
from launcher.models.weights import trainable_parameters
from launcher.plan.kernels import Kernels
from launcher.spec import load_spec
from tests.support import tiny

LABELS = ["maybe", "no", "yes"]


def model_of(folder, labels=None):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = "SequenceClassification" if labels else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    settings = {"attn_implementation": "eager"} | ({"num_labels": len(labels)} if labels else {})
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder, **settings)


def encoded(folder, rows):
    """(prompt ids, answer ids), where a class's number is the answer."""
    tokenizer, apart = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder,
    )
    if "label" in rows[0]:
        return [(tokenizer(row["text"]).input_ids, [LABELS.index(row["label"])]) for row in rows]
    answers = [tokenizer(row["completion"], add_special_tokens=apart).input_ids + [1] * (not apart) for row in rows]
    return [(tokenizer(row["prompt"]).input_ids, answer) for row, answer in zip(rows, answers, strict=True)]


def logits_of(model, prompt, answer):
    """`[answer, vocabulary or classes]`"""

    def inputs(ids):
        return {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}

    if model.config.is_encoder_decoder:
        start = model.config.decoder_start_token_id
        return model(**inputs(prompt), decoder_input_ids=torch.tensor([[start, *answer[:-1]]])).logits[0]
    logits = model(**inputs(prompt + answer[:-1])).logits
    return logits if logits.ndim == 2 else logits[0, -len(answer) :]


def mean_loss(model, examples):
    logits = torch.cat([logits_of(model, *example) for example in examples])
    return F.cross_entropy(logits, torch.tensor([id_ for _, answer in examples for id_ in answer]))


def report(run):
    return json.loads(Path(run, "run_report.json").read_text())


def stored(folder):
    return {key: tensor for file in Path(folder).glob("*.safetensors") for key, tensor in load_file(file).items()}


class Ours:
    """A method on a tiny model, with every trainable value moved off its start, on the path that a job would take."""

    def __init__(self, folder, name, method, quantize=None, kernels=None):
        self.labels = LABELS if name in tiny.ENCODERS else None
        model = {"name": folder, "quantize": quantize}
        self.spec = load_spec({"model": model, "data": {"train": "."}, "method": method, "output_dir": "."})
        self.source = ModelSource(self.spec.model, labels=self.labels)
        family, applied = family_of(self.source.load(torch.float32)), make_method(self.spec.method)
        applied.apply(family, Setup())
        self.parameters = trainable_parameters(family.model)
        torch.manual_seed(2)
        for parameter in self.parameters.values():
            parameter.data += 0.2 * torch.randn_like(parameter)
        self.examples = encoded(folder, (tiny.labelled_rows if self.labels else tiny.make_rows)(6))
        self.batch = pack(TokenSequence.of(*example) for example in self.examples)
        self.network = Network(family.model, torch.float32, torch.device("cpu"))
        self._probe = Probe(self.network, self.network, probe_batch(self.batch.sequences[0], family))
        self._choices = (family.packing_limit(99) or ["packed"])[0], kernels or Kernels(), applied.fused_path(family)

    def loss(self):
        """The mean. Its gradient is in the parameters afterwards."""
        assert self._probe.choose_path(*self._choices) is None
        loss = self.network.loss(self.batch) / len(self.batch.target_labels)
        loss.backward()
        return loss
