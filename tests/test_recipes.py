import json

import pytest

from tests.support import oracle, tiny
from tests.support.pool import ROOT

STAND_INS = {
    "answer-span-full.json": "gpt_neox",
    "chatglm-6b-lora-zero2.json": "remote",
    "demo.json": "llama_tied",
    "glm-4-9b-lora-zero2.json": "glm",
    "llama-3.1-70b-lora-two-nodes.json": "llama",
    "llama-3.1-8b-full-one-node.json": "llama",
    "llama-3.1-8b-alpaca-lora.json": "llama",
}


@pytest.mark.parametrize("recipe", sorted(path.name for path in (ROOT / "recipes").glob("*.json")))
def test_each_recipe_validates_and_trains_a_tiny_model_of_its_family(
    recipe, zerolora, model_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(ROOT)
    assert zerolora("validate", f"recipes/{recipe}").returncode == 0
    overrides = [f"model.name={model_folder(STAND_INS[recipe])}", "model.revision=null", "train.max_steps=2"]
    overrides += [f"output_dir={tmp_path / 'run'}", "data.max_length=512"]
    if "hub" in json.loads((ROOT / "recipes" / recipe).read_text())["data"]["train"][0]:
        (tmp_path / "hub").mkdir()  # `datasets` opens a folder as it does a repository
        tiny.write_rows(tmp_path / "hub" / "train.jsonl", [{"instruction": "go", "input": "", "output": "far"}] * 3)
        overrides.append(f"data.train.0.hub={tmp_path / 'hub'}")
    result = zerolora("train", f"recipes/{recipe}", "--dev", *(f"--set={override}" for override in overrides))
    assert result.returncode == 0, result.stderr
    assert len(oracle.metrics(tmp_path / "run")) == 2


def test_the_demo_shows_answers_before_and_after(zerolora, model_folder, tmp_path):
    result = zerolora("demo", "--set", f"model.name={model_folder('llama')}", "--set", f"output_dir={tmp_path / 'run'}")
    before, after = (
        [line[8:] for line in result.stdout.splitlines() if line.startswith(key)] for key in ("Before", "After")
    )
    assert len(before) == len(after) == 3
    assert before != after
