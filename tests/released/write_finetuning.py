"""Writes what a release stores in fine-tuning into the current folder, which lies beside v1.

That is two labelled databases, a run that a signal stopped half-way, its exports and predictions,
and the weights that it ends with.
"""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np

from tests.released.write_pretraining import WORDS
from uniter.cli.main import main
from uniter.training.trainer import Trainer

STEPS = 24
IMAGES = "../v1/img_db"


def run(*args):
    assert main(list(args)) == 0


def write_databases():
    generator = np.random.default_rng(0)
    for name, count in (("labels", 16), ("labels_val", 6)):
        rows = ["id,image,text,label"]
        for number in range(count):
            text = " ".join(generator.choice(WORDS.split(), 2 + number % 3))
            rows.append(f"{name}{number},{number % 4},{text},{['cat', 'dog', 'bird'][number % 3]}")
        Path(f"{name}.csv").write_text("\n".join(rows) + "\n")
        flags = ["--img_db", IMAGES, "--tokenizer", "../v1/txt_db/tokenizer", "--output_dir", name]
        run("prepare-task", "classify", f"{name}.csv", *flags)


def write_config():
    config = {
        "task": "classify",
        "output_dir": "run",
        "checkpoint": "../v1/run",
        "train_txt_db": "labels",
        "val_txt_db": "labels_val",
        "train_img_db": IMAGES,
        "train_batch_size": 48,
        "num_train_steps": STEPS,
        "valid_steps": STEPS // 2,
        "log_steps": 5,
        "optim": "muon",
        "decay": "wsd",
        "learning_rate": 3e-3,
        "dropout": 0,
        "precision": "fp32",
        "report_to": "none",
        "n_workers": 0,
    }
    Path("config.json").write_text(json.dumps(config))


def write_runs():
    train, real_step = ["finetune", "--config", "config.json"], Trainer.train_step
    run(*train, "--output_dir", "whole")
    shutil.copy(f"whole/checkpoints/step_{STEPS}/model.safetensors", "final.safetensors")
    shutil.copy("whole/metrics.jsonl", "final_metrics.jsonl")

    def signalling_step(trainer, update, batches, stop):
        if update.step == STEPS // 2 - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return real_step(trainer, update, batches, stop)

    Trainer.train_step = signalling_step
    run(*train)
    data = ["--txt_db", "labels_val", "--img_db", IMAGES, "--output_dir", "whole/predicted"]
    run("predict", "--checkpoint", "run", *data)
    shutil.copy("whole/predicted/predictions.jsonl", "predictions.jsonl")
    for kind in ("uniter", "transformers"):
        run("export", "--checkpoint", "run", "--format", kind, "--output_dir", f"for_{kind}")
    shutil.rmtree("whole")
    os.remove("run/report.html")


if __name__ == "__main__":
    write_databases()
    write_config()
    write_runs()
