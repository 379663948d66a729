"""Scoring a run's result, a checkpoint, or the model that a spec starts from. Each rank holds the whole model."""

from contextlib import ExitStack
from datetime import timedelta
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from launcher.data.sets import ExampleSet
from launcher.engine.device import describe_hardware, device_for, return_freed_memory, using_device
from launcher.engine.ranks import Ranks, joined
from launcher.errors import InputError, listing
from launcher.evaluation.evaluator import Evaluator, Scores, check_scorable
from launcher.evaluation.kept import keep_scores
from launcher.evaluation.runner import Runner
from launcher.evaluation.start import cached_scores, score_start
from launcher.export.trained import Trained
from launcher.methods import make_method
from launcher.models.facts import model_facts
from launcher.models.families import family_of
from launcher.models.network import Network
from launcher.models.precision import DTYPES
from launcher.models.probe import Probe, probe_batch
from launcher.objectives import OBJECTIVES, make_objective
from launcher.plan.facts import Hardware
from launcher.plan.kernels import choose_kernels, why_not_fused
from launcher.preflight import Inputs
from launcher.reports.logs import logging_to_terminal
from launcher.reports.record import RunRecord
from launcher.reports.run_folder import RunFolder
from launcher.spawn.environment import Place
from launcher.spawn.work import Scoring
from launcher.spec import JobSpec, load_spec
from launcher.spec.job import Precision
from launcher.spec.objectives import head_labels

_ONLY_FOR_TRAINING = [f"evaluate.{name}=null" for name in ("best", "patience", "every_steps")]


def score(request: Scoring, place: Place) -> Scores:
    """Every rank must make the call."""
    with ExitStack() as stack:
        ranks = stack.enter_context(joined(place, timedelta(days=1))) if place.ranks > 1 else Ranks()
        if ranks.is_first:
            stack.enter_context(logging_to_terminal())
        with ranks.together():
            target = Path(request.target)
            own = [one for one in request.overrides if one.startswith(("model.", "method."))]
            trained = Trained.find(target, own) if target.is_dir() else None
            spec = _spec(request, trained)
            inputs = Inputs(spec, trained.source()) if trained else Inputs.of(spec)
            OBJECTIVES[spec.objective.type].fitted(spec.objective, inputs.source.kind, inputs.source.context)
            sets = _sets(request, inputs, trained)
            device = device_for(place)
            stack.enter_context(using_device(device, place, tf32=spec.train.tf32))
            stack.enter_context(torch.no_grad())
        spec, objective = inputs.spec, make_objective(inputs.spec.objective, inputs.prompter)
        hardware = describe_hardware(device, 1, 1)
        precision = hardware.fastest_precision if spec.train.precision == "auto" else spec.train.precision
        precision = "bf16" if precision == "fp8" else precision

        def runner_for(inputs: Inputs, trained: Trained | None) -> Runner:
            with ranks.together():
                network = _network(inputs, trained, sets, hardware, precision, device)
            return Runner.alone(
                network, ranks, None if spec.train.micro_batch_tokens == "auto" else spec.train.micro_batch_tokens
            )

        if objective.needs_start:
            with ranks.together():
                start = Inputs.of(spec) if trained else inputs
                if trained and start.start_digest != trained.description.start_digest:
                    raise InputError(
                        "method.init_from has changed since the run, whose scores are measured against it."
                    )
                folder = start.start_folder(start.source.digest, precision)
            objective.start = dict(ranks.on_first(lambda: cached_scores(folder)))
            if any(one.key not in objective.start for example in chain(*sets.values()) for one in example.sequences):
                objective.start = score_start(runner_for(start, None), chain(*sets.values()), folder)
                return_freed_memory()
        evaluator = Evaluator(spec.evaluate, objective, inputs.prompter, inputs.corpus.stop_ids)
        predictions = Path(request.predictions) if request.predictions else None
        scores = evaluator.score(sets, runner_for(inputs, trained), predictions)
        if trained and ranks.is_first:
            keep_scores(scores, trained, spec.objective, test=request.test)
        return scores


def _spec(request: Scoring, trained: Trained | None) -> JobSpec:
    if not trained:
        return load_spec(request.target, request.overrides)
    run = RunFolder.around(Path(request.target))
    spec = load_spec(run.spec if run else trained.as_spec(), [*_ONLY_FOR_TRAINING, *request.overrides])
    free = {
        *spec.objective.free_in_eval,
        *["scorer"] * (getattr(spec.objective, "scorer", "") in ("likelihood", "generation")),
    }
    now, then = (one.model_dump_json(exclude=free) for one in (spec.objective, trained.description.objective))
    if now != then or head_labels(spec.objective) != head_labels(trained.description.objective):
        allowed = f", but for {listing(sorted(free))}" * bool(free)
        raise InputError(f"--set cannot change a trained model's objective{allowed}.")
    return spec


def _sets(request: Scoring, inputs: Inputs, trained: Trained | None) -> dict[str, ExampleSet]:
    spec, run = inputs.spec, trained and RunFolder.around(Path(request.target))
    if not (sets := inputs.corpus.test if request.test else inputs.corpus.eval):
        part, hint = "test" if request.test else "eval", " With --test, data.test is scored." * bool(spec.data.test)
        raise InputError(
            f"data.{part} names nothing to score. Add a source, such as --set data.{part}=rows.jsonl.{hint}"
        )
    if run and spec.data.eval_fraction and not request.test:
        held_out = (RunRecord.read(run).data_digest, load_spec(run.spec).data.eval_fraction)
        if held_out != (inputs.corpus.train.digest, spec.data.eval_fraction):
            raise InputError(
                "data.eval_fraction: it or the training data has changed since the run, so other rows would be held "
                "out, and some were trained on. Add --set data.eval_fraction=0."
            )
    if (
        request.predictions
        and not spec.evaluate.answer_metrics
        and getattr(spec.objective, "scorer", "") != "generation"
    ):
        raise InputError("--predictions: no metric generates answers. Add one, as in --set evaluate.metrics=rougeL.")
    if trained:
        inputs.corpus.check_texts(trained.description.form, sets)
    check_scorable(spec.evaluate, spec.objective, sets, None)
    return sets


def _network(
    inputs: Inputs,
    trained: Trained | None,
    sets: dict[str, ExampleSet],
    hardware: Hardware,
    precision: Precision,
    device: torch.device,
) -> Network:
    spec, dtype = inputs.spec, DTYPES[precision]
    model = trained.load(inputs.source, dtype) if trained else _starting_model(inputs, sets, dtype)
    network = Network(model.to(device), dtype, device)
    fused = make_method(spec.method).fused_path(network.family)
    longest = spec.objective.held_tokens(max(one.longest().tokens for one in sets.values()))
    facts = model_facts(network.family, longest, fusable=fused is not None)
    inputs.check_tokens(sets, facts.vocabulary)
    fuses = not why_not_fused(spec, facts, facts.packing, stage=0)
    kernels = choose_kernels(spec, facts, hardware, precision, fused=fuses)
    probe = Probe(
        network, network, probe_batch(next(iter(sets.values()))[0].sequences[0], network.family), training=False
    )
    probe.choose_path(facts.packing, kernels, fused)
    return network


def _starting_model(inputs: Inputs, sets: dict[str, ExampleSet], dtype: torch.dtype) -> torch.nn.Module:
    source = inputs.source
    method = make_method(inputs.spec.method)
    family = family_of(source.load(method.base_dtype(dtype)))
    method.apply(family, inputs.setup(inputs.grow(family, Tensor.detach, sets)))
    if inputs.start:
        inputs.start.load_into(family.model)
    return family.model
