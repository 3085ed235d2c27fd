"""Writes what a release stores, from made-up data, into the current folder.

That is two databases, a run that a signal stopped half-way, and the weights that it ends with.
"""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
from transformers import BertTokenizer

from uniter.cli.main import main
from uniter.training.trainer import Trainer
from uniter_data import DetectFeatLmdbWriter, TxtTokLmdbWriter, Vocabulary

WORDS = "a the red green blue small large cat dog bird sits runs flies on near grass sand water"
STEPS = 24


def write_databases():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split()]
    tokenizer = BertTokenizer(vocab={token: id_ for id_, token in enumerate(tokens)})
    vocabulary, generator = (
        Vocabulary.from_tokenizer(tokenizer, "made-up"),
        np.random.default_rng(0),
    )
    records = {"captions": {}, "images": {}}
    with DetectFeatLmdbWriter("img_db") as images, TxtTokLmdbWriter("txt_db", vocabulary) as texts:
        for number in range(12):
            key, rows = f"{number % 4}.npz", 2 + number % 4
            if key not in images:
                arrays = {
                    "features": generator.integers(-8, 8, (rows, 6)) / 8,
                    "norm_bb": generator.integers(8, size=(rows, 6)) / 8,
                    "soft_labels": generator.multinomial(8, [0.25] * 4, rows) / 8,
                }
                images.add(key, arrays, rows)
                records["images"][key] = {name: array.tolist() for name, array in arrays.items()}
            raw = " ".join(generator.choice(WORDS.split(), 3 + number % 3))
            record = {"input_ids": vocabulary.encoder([raw])[0], "img_fname": key, "raw": raw}
            texts.add(str(number), **record)
            records["captions"][str(number)] = record
    Path("records.json").write_text(json.dumps(records))
    return len(tokens)


def write_configs(vocab_size):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 16}
    model = sizes | {"num_hidden_layers": 2, "max_position_embeddings": 8, "vocab_size": vocab_size}
    tasks = ["itm", "mlm", "mrfr", "mrc", "mrckl", "blind_mlm", "caption"]
    datasets = [{"name": "made-up", "db": ["txt_db"], "img": ["img_db"], "tasks": tasks}]
    config = {
        "output_dir": "run",
        "model_config": "model.json",
        "train_datasets": datasets,
        "val_datasets": datasets,
        "train_batch_size": 48,
        "gradient_accumulation_steps": 2,
        "num_train_steps": STEPS,
        "log_steps": 5,
        "learning_rate": 3e-3,
        "dropout": 0,
        "precision": "fp32",
        "n_workers": 0,
    }
    Path("model.json").write_text(json.dumps(model))
    Path("config.json").write_text(json.dumps(config))


def write_runs():
    train, real_step = ["pretrain", "--config", "config.json"], Trainer.train_step
    assert main([*train, "--output_dir", "whole"]) == 0
    shutil.copy(f"whole/checkpoints/step_{STEPS}/model.safetensors", "final.safetensors")
    shutil.copy("whole/metrics.jsonl", "final_metrics.jsonl")

    def signalling_step(trainer, update, batches, stop):
        if update.step == STEPS // 2 - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return real_step(trainer, update, batches, stop)

    Trainer.train_step = signalling_step
    assert main(train) == 0
    data = ["--txt_db", "txt_db", "--img_db", "img_db", "--output_dir", "whole/eval"]
    assert main(["eval-mlm", "--checkpoint", "run", *data]) == 0
    shutil.copy("whole/eval/metrics.json", "eval_metrics.json")
    # TensorBoard's files are named after the host, and the report is drawn anew.
    for folder in ("whole", "run/tensorboard"):
        shutil.rmtree(folder)
    os.remove("run/report.html")


if __name__ == "__main__":
    write_configs(write_databases())
    write_runs()
