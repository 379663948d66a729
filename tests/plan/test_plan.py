import json
from dataclasses import replace

import pytest
import torch
import transformers

from launcher import InputError
from launcher.plan.examples import EXAMPLE_DATA, EXAMPLE_HARDWARE, EXAMPLE_MODEL, example_configs
from launcher.plan.planner import make_plan
from launcher.plan.schedule import Schedule
from launcher.plan.user_config import UserConfig
from launcher.spec import load_spec
from tests.support import oracle
from tests.support.pool import ROOT

LEAST = {"model": {"name": "org/model"}, "data": {"train": "train.jsonl"}, "output_dir": "run"}
FULL = replace(EXAMPLE_MODEL, trainable_parameters=EXAMPLE_MODEL.total_parameters)


def plan(*overrides, model=EXAMPLE_MODEL, data=EXAMPLE_DATA, **hardware):
    spec, hardware = load_spec(LEAST, overrides), replace(EXAMPLE_HARDWARE, **hardware)
    return make_plan(UserConfig.read(spec.zero.config).translated(spec, hardware.ranks), model, data, hardware)


def test_the_shipped_zero_configs_are_current():
    shipped = {path.name: json.loads(path.read_text()) for path in (ROOT / "ds_configs").glob("*.json")}
    assert shipped == example_configs(), "run `make generated`"


@pytest.mark.parametrize("name", example_configs())
def test_a_rendered_config_is_accepted_back(name):
    assert plan(f"zero.config={ROOT / 'ds_configs' / name}").zero_config == example_configs()[name]


def test_the_layout_gets_leaner_as_memory_gets_shorter():
    roomy, tight = plan().layout, plan(ranks=1, memory_bytes=26 << 30).layout
    assert (roomy.stage, roomy.offload, roomy.recompute_layers) == (0, "none", 0)
    assert (tight.stage, tight.offload) == (0, "none")
    assert 0 < tight.recompute_layers < EXAMPLE_MODEL.layers
    assert plan(memory_bytes=16 << 30).layout.stage == 3
    assert plan(model=FULL).layout.stage in (2, 3)
    assert plan(model=FULL, ranks=1).layout.offload == "optimizer"
    sharded = plan("zero.stage=3", "train.batch_size=128", memory_bytes=30 << 30).layout
    assert (sharded.micro_batch_tokens, sharded.recompute_layers > 0) == (16384, True)
    assert not plan(memory_bytes=1 << 30).fits


def test_graphs_serve_the_small_passes_in_memory_that_the_layout_leaves():
    def made(*overrides, **hardware):
        return plan(*overrides, ranks=1, **hardware)

    plain, roomy = made(), made("train.compile=graphs", memory_bytes=1 << 40).kernels
    assert 0 < roomy.graph_tokens < 16384
    assert plain.kernels == replace(roomy, triton=True, graph_tokens=0, graph_bytes=0)
    assert not made("train.compile=false").kernels.triton
    for gibibytes in range(20, 80, 3):
        own = made("train.compile=graphs", memory_bytes=gibibytes << 30)
        assert own.layout == made(memory_bytes=gibibytes << 30).layout
        assert own.memory.total_bytes <= 0.9 * own.hardware.memory_bytes


def test_experts_in_separate_modules_rule_out_stages_2_and_3():
    with pytest.raises(InputError, match=r"zero\.stage"):
        plan("zero.stage=2", model=replace(EXAMPLE_MODEL, skips_modules=True))


@pytest.mark.parametrize("shape", ["linear", "cosine", "constant"])
def test_schedules_follow_transformers_but_never_reach_zero(shape):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    name = "constant_with_warmup" if shape == "constant" else shape
    factor = transformers.get_scheduler(name, optimizer, 7, 100).lr_lambdas[0]
    schedule = Schedule.of(
        load_spec(LEAST, [f"schedule.type={shape}", "schedule.warmup=0.07", "optimizer.lr=0.5"]), 1600
    )
    # Their warm-up starts at zero, so ours is one step ahead until the peak.
    expected = [0.5 * factor(step if step <= 7 else step - 1) for step in range(1, 101)]
    assert [schedule.lr(step) for step in range(1, 101)] == pytest.approx(expected)
    assert min(expected) > 0


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_the_scheduled_rate_is_the_one_that_is_applied(jobs, stage):
    spec = jobs.spec(stage=stage, schedule={"warmup": 4}, train={"max_steps": 1})
    run = jobs.run(spec, 2)
    assert oracle.metrics(run)[0]["train/lr"] == 2.5e-4
    # Adam's first step moves each weight by the rate.
    moved = max(tensor.abs().max().item() for key, tensor in oracle.result_tensors(run).items() if "lora_B" in key)
    assert moved == pytest.approx(2.5e-4, rel=1e-3)


@pytest.fixture
def with_config(tmp_path):
    def make(config, *overrides):
        (tmp_path / "ds.json").write_text(json.dumps(config))
        return plan(f"zero.config={tmp_path / 'ds.json'}", *overrides)

    return make


def test_a_users_config_is_filled_from_the_spec(with_config):
    autos = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    zero = {
        "stage": 2,
        "reduce_bucket_size": "auto",
        "allgather_bucket_size": 2e8,
        "offload_optimizer": {"device": "cpu"},
    }
    made = with_config(
        autos | {"fp16": {"enabled": True}, "bf16": {"enabled": "auto"}, "zero_optimization": zero},
        "train.max_grad_norm=0.3",
    )
    assert (made.precision, made.layout.stage, made.layout.offload) == ("fp16", 2, "optimizer")
    assert made.zero_config["gradient_clipping"] == 0.3
    assert made.zero_config["zero_optimization"]["allgather_bucket_size"] == 200_000_000
    assert "auto" not in json.dumps(made.zero_config)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"gradient_clipping": 5}, r"gradient_clipping gives 5, but train\.max_grad_norm is 1"),
        ({"train_batch_size": 99}, "train_batch_size"),
        (
            {"gradient_accumulation_steps": 8, "train_micro_batch_size_per_gpu": 2},
            r"gradient_accumulation_steps.*128.*train\.batch_size is 16",
        ),
        ({"bf16": {"enabled": True}}, "bf16.enabled"),
        ({"fp16": {"enabled": "no"}}, "fp16.enabled is 'no'"),
        ({"zero_optimization": {"stage": 3}}, "zero_optimization.stage"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}, "optimizer.params.lr"),
        ({"scheduler": {"type": "OneCycle"}}, "scheduler.type"),
        ({"steps_per_print": "auto"}, "steps_per_print"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "zero_quantized_gradients"),
    ],
)
def test_a_users_config_that_contradicts_the_spec_names_the_key(with_config, config, key):
    with pytest.raises(InputError, match=key):
        with_config(
            config,
            'train={"precision": "fp32", "batch_size": 16, "max_grad_norm": 1}',
            "optimizer.lr=0.1",
            "zero.stage=0",
        )


def test_the_plan_command_counts_steps_and_tokens(jobs, zerolora):
    spec = jobs.spec(train={"epochs": 2})
    summary = json.loads(zerolora("plan", jobs.file(spec), "--json").stdout)
    assert "ZeRO config" in zerolora("plan", jobs.file(spec)).stdout
    run = jobs.run(spec)
    assert summary == json.loads((run / "plan.json").read_text())
    assert summary["steps"] == len(oracle.metrics(run))
    assert 2 * summary["tokens"] == sum(line["train/tokens"] for line in oracle.metrics(run))


def test_a_users_optimizer_and_scheduler_are_translated_and_speed_keys_dropped_with_a_notice(jobs, tmp_path, zerolora):
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "betas": [0.8, 0.9], "eps": "auto", "weight_decay": 0.1}},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {"warmup_num_steps": 2, "total_num_steps": 5, "warmup_min_lr": 0},
        },
        "zero_optimization": {"stage": 1, "overlap_comm": True, "reduce_bucket_size": 1e4},
        "gradient_clipping": 0.5,
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    spec = jobs.spec() | {"optimizer": {}, "schedule": {}}
    result = zerolora("train", jobs.file(spec), "--set", f"zero.config={tmp_path / 'ds.json'}")
    assert "zero_optimization.overlap_comm" in result.stderr
    stated = jobs.elsewhere(
        spec,
        stage=1,
        optimizer={"lr": 3e-3, "betas": [0.8, 0.9], "weight_decay": 0.1},
        schedule={"type": "linear", "warmup": 2},
        train={"max_steps": 5, "max_grad_norm": 0.5},
    )
    oracle.assert_same_result(spec["output_dir"], jobs.run(stated), 1e-6)


def test_the_plan_says_what_to_change():
    assert "larger devices" in plan(memory_bytes=1 << 30).all_notes()[-1]
    assert "Only 16 of the 64 ranks" in plan(ranks=64).all_notes()[0]
    assert "few long examples" in plan(data=replace(EXAMPLE_DATA, longest=60_000)).all_notes()[0]
    assert plan().all_notes() == []


def test_planning_for_hardware_that_is_not_there(jobs, zerolora):
    spec = jobs.file(jobs.spec(train={"precision": "auto"}))
    summary = json.loads(zerolora("plan", spec, "--gpus", 16, "--gpu-memory", 40, "--json").stdout)
    assert (summary["device"], summary["ranks"], summary["precision"]) == ("cuda", 16, "bf16")
    assert summary["memory_per_rank"]["available_bytes"] == 40 << 30


def test_a_batch_size_from_a_users_config_survives_a_resume_on_other_ranks(jobs, tmp_path):
    (tmp_path / "ds.json").write_text('{"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}')
    spec = jobs.spec(zero={"config": str(tmp_path / "ds.json")}) | {"train": {}}
    jobs.run(spec, 2)
    run = jobs.run(jobs.changed(spec, train={"epochs": 2}))
    assert [line["train/samples_seen"] for line in oracle.metrics(run)] == [4, 8, 9, 13, 17, 18]
