import json
from pathlib import Path

import pytest

from launcher import InputError, JobSpec
from launcher.plan.user_config import UserConfig
from launcher.spec import load_spec

LEAST = {"model": {"name": "org/model"}, "data": {"train": "train.jsonl"}, "output_dir": "run"}


def test_defaults():
    spec = load_spec(LEAST).resolved()
    assert spec["data"]["train"][0]["path"] == str(Path.cwd() / "train.jsonl")
    assert spec["optimizer"] == {"type": "adamw", "lr": 2e-4, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
    assert (spec["method"]["r"], spec["method"]["alpha"], spec["train"]["batch_size"]) == (16, 32, 16)
    assert load_spec(LEAST, ["method.type=full"]).lr == 2e-5
    assert load_spec(spec).resolved() == spec


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.json",
            "\ufeff"
            + json.dumps(LEAST | {"$schema": "x", "optimizer": {"lr": 1e-4}, "zero": {"stage": "2"}}, indent=1).replace(
                "\n", "\r\n"
            ),
        ),
        (
            "A.YML",
            "# mine\nmodel: {name: org/model}\ndata:\n  train: [train.jsonl]\ntrain:\nmethod: LoRA\n"
            "optimizer: {lr: 1e-4, type: AdamW}\nzero: {stage: 2}\noutput_dir: run",
        ),
    ],
)
def test_files_as_people_type_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert load_spec(tmp_path / name).resolved() == load_spec(LEAST, ["optimizer.lr=1e-4", "zero.stage=2"]).resolved()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{\n"a": 1,\n}', r"line \d.*trailing commas"),
        ("a.json", '{"train": {}, "train": {}}', '"train" appears twice'),
        ("a.yaml", "train: {seed: 1, seed: 2}", '"seed" appears twice'),
        ("a.yaml", "a: 1\n\tb: 2", "line 2"),
        ("a.yaml", "", "one mapping"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.yaml", "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "more than"),
    ],
    ids=range(7),
)
def test_files_that_cannot_be_read(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        load_spec(tmp_path / name)


def test_yaml_words_times_and_codes_mean_what_their_field_takes(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "model: {name: a/b, template_date: 2024-01-02, config_overrides: {use_cache: no}}\n"
        "data: {train: {path: a.csv, where: {country: [NO, SE], zip: 0123, day: 2024-01-02, done: true}}}\n"
        "objective: {type: classification, verbalizers: [no, yes]}\n"
        "train: {shuffle: no, compile: off, tf32: Yes, seed: 010}\n"
        "launch: {slurm: {time: 12:00:00}}\n"
        "output_dir: run"
    )
    spec = load_spec(tmp_path / "a.yaml")
    assert (spec.launch.slurm.time, spec.objective.verbalizers) == ("12:00:00", ["no", "yes"])
    assert spec.data.train[0].where == {"country": ["NO", "SE"], "zip": "0123", "day": "2024-01-02", "done": True}
    assert (spec.train.shuffle, spec.train.compile, spec.train.tf32, spec.train.seed) == (False, False, True, 10)
    assert (spec.model.template_date.day, spec.model.config_overrides) == (2, {"use_cache": False})


def test_yaml_flags_stay_flags_where_no_field_converts_them(tmp_path):
    (tmp_path / "zero.yaml").write_text("dump_state: no\nzero_optimization: {stage: 2, overlap_comm: off}")
    config = UserConfig.read(str(tmp_path / "zero.yaml"))
    assert (config.passed_on, config.tuning) == ({"dump_state": False}, {"overlap_comm": False})
    (tmp_path / "a.yaml").write_text(
        "model: {name: a/b, config_overrides: {rope_parameters: {truncate: no}, each: [on], id2label: {'0': no}}}\n"
        "data: {train: a.csv}\noutput_dir: run"
    )
    expected = {"rope_parameters": {"truncate": False}, "each": [True], "id2label": {"0": "no"}}
    assert load_spec(tmp_path / "a.yaml").model.config_overrides == expected


def test_overrides_reach_into_short_forms_and_fill_the_output_folder():
    overrides = [
        "data.train.0.limit=3",
        "data.eval=a=b.json",
        "trackers=wandb",
        "trackers.0.project=mine",
        'method.targets=["q"]',
        "output_dir=r/{model.name}-{optimizer.lr}-{train.epochs}",
    ]
    spec = load_spec(LEAST, overrides)
    assert (spec.data.train[0].limit, spec.data.eval[0].label, spec.method.targets) == (3, "a=b", ["q"])
    assert spec.trackers[0].project == "mine"
    assert spec.output_dir == str(Path.cwd() / "r" / "model-0.0002-1")


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("optimizer.lr", "field=value"),
        ("data.train.3.limit=1", "list of 1"),
        ("model.name.x=1", "single value"),
        ("data.train.0.fromat=x", r'data\.train\.0\.fromat: unknown key\. Did you mean "format"'),
        ("train.batch_size=true", r"train\.batch_size: needs a number"),
        ("train.micro_batch_tokens=lots", r"train\.micro_batch_tokens: should be 'auto', or should be a valid integer"),
        ("optimizer.lr=NaN", r"optimizer\.lr"),
        ("schedule.warmup=2.5", r"schedule\.warmup"),
        ("model={}", r"model\.name: is required"),
        ("output_dir={optimizer.rate}", "not a field"),
        ('data.eval=["a/x.json", "b/x.jsonl"]', 'two sources are called "x"'),
        ('data.train.0.template={"prompt": "{", "completion": ""}', r"template\.prompt.*literal brace"),
        ('method={"type": "full", "r": 8}', r"method\.r: unknown key"),
    ],
)
def test_errors_name_the_field(override, cause):
    with pytest.raises(InputError, match=cause):
        load_spec(LEAST, [override])


def test_schema(zerolora):
    schema = json.loads(zerolora("schema").stdout)
    assert schema["properties"].keys() == {*JobSpec.model_fields, "$schema"}
    assert schema["required"] == ["model", "data", "output_dir"]
