"""Expected values from stock transformers, peft and plain PyTorch, one unpadded row at a time."""

import json
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def stock_model(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", trust_remote_code=True
    )


def peft_model(base, adapter, *, trainable=False):
    """PEFT only warns of keys that it cannot place, so this checks that it holds every stored tensor."""
    model = peft.PeftModel.from_pretrained(stock_model(base), adapter, is_trainable=trainable).eval()
    held = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    torch.testing.assert_close(held, load_file(Path(adapter, "adapter_model.safetensors")), rtol=0, atol=0)
    return model


def random_adapter(base, folder, **settings):
    """A PEFT folder whose B is not zero, so that A has a gradient from the first step."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**({"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings))
    model = peft.get_peft_model(stock_model(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    model.save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def encode(folder, rows):
    """(ids, prompt length) for completion rows."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    prompts = [tokenizer(row["prompt"]).input_ids for row in rows]
    answers = [tokenizer(row["completion"], add_special_tokens=False).input_ids for row in rows]
    return [(p + a + [tokenizer.eos_token_id], len(p)) for p, a in zip(prompts, answers, strict=True)]


def answer_logits(model, examples):
    return torch.cat(
        [model(input_ids=torch.tensor([ids], device=model.device)).logits[0, start - 1 : -1] for ids, start in examples]
    ).float()


def mean_loss(model, examples):
    labels = torch.tensor([id_ for ids, start in examples for id_ in ids[start:]], device=model.device)
    return F.cross_entropy(answer_logits(model, examples), labels)


def sequence_loss(model, sequences):
    """For sequences with any tokens supervised."""
    ids, labels = (
        [torch.tensor(getattr(s, name), device=model.device).long() for s in sequences] for name in ("ids", "labels")
    )
    logits = torch.cat([model(input_ids=row[None]).logits[0, :-1] for row in ids])
    return F.cross_entropy(logits.float(), torch.cat([row[1:] for row in labels]))


def plain_loop(model, examples, *, steps, batch_size, lr, max_norm=1.0, weight_decay=0.0):
    """Train in file order at a constant rate. Returns each step's loss and gradient norm."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr)
    batches = [examples[start : start + batch_size] for start in range(0, len(examples), batch_size)]
    curve = []
    for step in range(steps):
        loss = mean_loss(model, batches[step % len(batches)])
        loss.backward()
        curve.append((loss.item(), torch.nn.utils.clip_grad_norm_(parameters, max_norm).item()))
        optimizer.step()
        optimizer.zero_grad()
    return curve


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def assert_curve(run, expected, tolerance=1e-4):
    found = [(line["train/loss"], line["train/grad_norm"]) for line in metrics(run)]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), rtol=0, atol=tolerance)


def result_tensors(run):
    return {key: tensor for file in Path(run).glob("[am]*/*.safetensors") for key, tensor in load_file(file).items()}


def assert_same_result(run, other, tolerance=0.0):
    assert result_tensors(run)
    torch.testing.assert_close(result_tensors(run), result_tensors(other), rtol=0, atol=tolerance)
