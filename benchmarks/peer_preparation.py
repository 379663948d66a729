"""Tokenise a chat file as TRL does before training, on every core: `python peer_preparation.py MODEL FILE FOLDER`."""

import os
import sys

import datasets
import torch
import trl

if __name__ == "__main__":
    model, file, folder = sys.argv[1:]
    rows = datasets.load_dataset("json", data_files=file, split="train")
    workers = len(os.sched_getaffinity(0)) if len(rows) > 1000 else None
    gpu = torch.cuda.is_available()
    config = trl.SFTConfig(
        output_dir=folder, dataset_num_proc=workers, max_length=None, use_cpu=not gpu, report_to="none"
    )
    trl.SFTTrainer(model=model, args=config, train_dataset=rows)
