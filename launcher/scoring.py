"""Scoring a run's result, or the model that a spec starts from, in one process."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from launcher.data.cutting import Cutter
from launcher.engine.device import describe_hardware, device_for, using_device
from launcher.engine.ranks import Ranks
from launcher.errors import InputError
from launcher.evaluation.loss import Scores, score
from launcher.export.trained import Trained
from launcher.methods import make_method
from launcher.methods.base import Setup
from launcher.models.facts import model_facts
from launcher.models.families import family_of
from launcher.models.network import Network
from launcher.models.precision import DTYPES
from launcher.models.probe import Probe, probe_batch
from launcher.objectives import OBJECTIVES
from launcher.plan.kernels import choose_kernels, why_not_fused
from launcher.plan.layouts import FAST_PASS_TOKENS
from launcher.preflight import Inputs
from launcher.reports.run_folder import RunFolder
from launcher.spawn.environment import Place
from launcher.spec import load_spec


def evaluate(spec_or_run: Path, overrides: Sequence[str] = ()) -> Scores:
    trained = (
        Trained.find(spec_or_run, [o for o in overrides if o.startswith(("model.", "method."))])
        if spec_or_run.is_dir()
        else None
    )
    spec = load_spec(RunFolder.around(spec_or_run).spec if trained else spec_or_run, overrides)
    if not spec.data.eval:
        raise InputError("data.eval names nothing to score. Add a source, such as --set data.eval=test.jsonl.")
    inputs = Inputs(spec, trained.source()) if trained else Inputs.of(spec)
    sets = inputs.eval

    device = device_for(Place())
    hardware = describe_hardware(device, 1, 1)
    precision = hardware.fastest_precision if spec.train.precision == "auto" else spec.train.precision
    dtype = DTYPES[precision := "bf16" if precision == "fp8" else precision]
    with using_device(device, Place(), tf32=spec.train.tf32), torch.no_grad():
        model = trained.load(inputs.source, dtype) if trained else _starting_model(inputs, dtype)
        network = Network(model.to(device), dtype, device)
        longest = max(length for examples in sets.values() for length in examples.each("longest"))
        fused = make_method(inputs.spec.method).fused_path(network.family)
        facts = model_facts(network.family, longest, fusable=fused is not None)
        inputs.check_eval_tokens(facts.vocabulary)
        fuses = not why_not_fused(spec, facts, facts.packing, stage=0)
        kernels = choose_kernels(spec, facts, hardware, precision, fused=fuses, steps=0, tokens=0)
        sample = probe_batch(next(iter(sets.values()))[0], facts.vocabulary)
        Probe(network, network, sample).choose_path(facts.packing, replace(kernels, compiling="off"), fused)
        budget = spec.train.micro_batch_tokens
        cutter = Cutter(network.path.packing, FAST_PASS_TOKENS[device.type] if budget == "auto" else budget)
        objective = OBJECTIVES[spec.objective.type]()
        return {name: score(examples, objective, network, cutter, Ranks()) for name, examples in sets.items()}


def _starting_model(inputs: Inputs, dtype: torch.dtype) -> torch.nn.Module:
    source = inputs.source
    method = make_method(inputs.spec.method)
    family = family_of(source.load(method.base_dtype(dtype)))
    method.apply(family, Setup(untrained_tokens=source.token_names(inputs.grow(family, Tensor.detach))))
    if inputs.start:
        inputs.start.load_into(family.model)
    return family.model
