"""These tests run on a GPU, or with UNITER_SIMULATED_GPU=1 on a simulated one."""

from itertools import islice

import numpy as np
import pytest
import torch

from tests.conftest import scenes_config
from tests.generation.test_bert_shards import write_shards
from tests.generation.test_training import write_nli, write_reversals
from tests.gpu import simulated
from tests.support import image_arrays, write_captions, write_images, write_json
from uniter.config.files import load_config
from uniter.distributed.base import Engine
from uniter.training.pretrain import build_trainer
from uniter_data import TxtTokLmdb

OBJECTIVES = ["itm", "mlm", "mrfr", "mrckl"]


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        reason = simulated.unsupported_reason() or f"{simulated.VARIABLE}=1 simulates one"
        pytest.skip(f"there is no GPU; {reason}")


def train_for(config, updates, before=lambda: None):
    """Returns the trainer, which has written nothing."""
    trainer = build_trainer(load_config(config), Engine(), None)
    before()
    for update, batches, _ in islice(trainer.updates(), updates):
        trainer.train_step(update, batches, stop=False)
    return trainer


@pytest.fixture(scope="session")
def uneven(corpus, tmp_path_factory):
    """A dataset entry whose captions and images vary in length, as the scenes' do not."""
    folder, generator = tmp_path_factory.mktemp("uneven"), np.random.default_rng(0)
    counts = generator.integers(1, 14, 40)
    images = {str(n): image_arrays(count, 12, n, classes=5) for n, count in enumerate(counts)}
    captions = [
        (generator.integers(5, 40, generator.integers(1, 12)).tolist(), str(n % 40))
        for n in range(130)
    ]
    txt = write_captions(folder / "txt", captions, TxtTokLmdb(corpus / "val_db").vocabulary)
    return {"name": "uneven", "db": [str(txt)], "img": [str(write_images(folder / "img", images))]}


@pytest.fixture
def make_uneven(corpus, uneven, tmp_path):
    """Writes NAME.json for a run in the folder NAME, with accumulation and without dropout."""

    def make(name="run", tasks=OBJECTIVES, **overrides):
        values = {
            "train_datasets": [uneven | {"tasks": list(tasks)}],
            "val_datasets": [],
            "train_batch_size": 200,
            "gradient_accumulation_steps": 2,
            "num_train_steps": 24,
            "log_steps": 4,
            "learning_rate": 1e-3,
            "dropout": 0,
            "precision": "fp32",
        }
        values = scenes_config(corpus, tmp_path / name, **values | overrides)
        return write_json(tmp_path / f"{name}.json", values)

    return make


@pytest.fixture
def other_tasks(corpus, tmp_path):
    """Config keys for the tasks that read files of their own."""
    sequences = [["red", "blue", "green"][: 1 + n % 3] * (1 + n % 4) for n in range(30)]
    files = {
        "bert": write_shards(tmp_path / "shards", rows=9),
        "seq2seq": write_reversals(tmp_path / "pairs.csv", sequences),
        "nli": write_nli(tmp_path / "nli.tsv"),
        "region_caption": corpus / "val_regions.json",
    }
    datasets = [{"db": str(file), "tasks": task} for task, file in files.items()]
    datasets[-1]["img"] = str(corpus / "img_db")
    return {"train_datasets": datasets, "tokenizer": str(corpus / "val_db/tokenizer")}
