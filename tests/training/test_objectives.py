from collections import Counter
from dataclasses import asdict
from itertools import islice

import pytest
import torch

from tests.support import (
    PRETRAIN,
    ROOT,
    final_weights,
    image_arrays,
    launch,
    logged,
    long,
    write_captions,
    write_images,
    write_json,
)
from uniter.config.files import load_config, read_config_values, read_model_config
from uniter.distributed.base import Engine
from uniter.training.data import RunData
from uniter.training.pretrain import build_trainer
from uniter.training.streams import plan_updates
from uniter_model.weights import part_of, standalone_weights

pytestmark = pytest.mark.slow

TASKS = ["itm", "mlm", "mrfr", "mrckl"]


@pytest.mark.parametrize(("launcher", "ranks"), [long("python", 1), ("horovodrun", 2)])
def test_the_published_recipe_trains_every_task(
    horovod, flickr, reference, tmp_path, launcher, ranks
):
    recipe = asdict(load_config("pretrain-base"))
    for split in ("train_datasets", "val_datasets"):
        paths = {"db": [str(flickr / "txt_db")], "img": [str(flickr / "img_db")]}
        recipe[split] = [recipe[split][0] | paths]
    recipe |= {
        "output_dir": str(tmp_path / "run"),
        "checkpoint": str(reference / "model_step_0.pt"),
    }
    recipe |= {"model_config": str(reference / "model.json")}
    recipe |= {"num_train_steps": 24, "warmup_steps": 2, "valid_steps": 4, "save_steps": 24}
    done = launch(launcher, ranks, PRETRAIN, "--config", write_json(tmp_path / "c.json", recipe))
    assert "training is in float32 although fp16 is true" in done.stdout
    for task in TASKS:
        losses = [line["loss"] for line in logged(tmp_path / "run", "val", task=task)]
        assert losses[-1] < losses[0], task
    lines = logged(tmp_path / "run")
    assert (
        sum(line["task_examples"] for line in lines) == lines[0]["examples"] == 24 * 2 * 50 * ranks
    )


def test_pairs_are_drawn_by_ratio_and_alike_on_every_rank(make_config):
    config = load_config(make_config(tasks=TASKS))
    config.train_datasets[0].mix_ratio = [2, 2, 1, 0]
    pairs = RunData(config).train

    def drawn(rank):
        updates = plan_updates(pairs, budget=448, seed=1, rank=rank, world_size=2)
        return [update.task_dataset.task.name for update in islice(updates, 1500)]

    shares = {name: count / 1500 for name, count in Counter(drawn(0)).items()}
    assert drawn(0) == drawn(1)
    assert shares == pytest.approx({"itm": 0.4, "mlm": 0.4, "mrfr": 0.2}, abs=0.04)


@pytest.mark.parametrize("optim", ["adamw", "adam", "adamax"])
def test_only_the_drawn_tasks_head_moves(make_config, optim):
    heads = {
        "itm": {"itm_output", "uniter.pooler"},
        "mlm": {"cls.predictions"},
        "mrfr": {"feat_regress"},
        "mrckl": {"region_classifier"},
    }
    trainer = build_trainer(load_config(make_config(tasks=TASKS, optim=optim)), Engine(), None)
    for update, batches, _ in islice(trainer.updates(), 16):
        before = standalone_weights(trainer.model)
        trainer.train_step(update, batches, stop=False)
        moved = {
            part_of(n) for n, p in trainer.model.named_parameters() if not torch.equal(p, before[n])
        }
        assert moved & set().union(*heads.values()) == heads[update.task_dataset.task.name]
    assert len(trainer.meter.examples) == 4


def test_compressed_databases_and_a_fixed_number_of_regions(cli, make_config, tmp_path):
    images = {key: image_arrays(9, classes=4) for key in "ab"}
    img = write_images(tmp_path / "img", images, keep_all=True, compress=True)
    txt = write_captions(tmp_path / "txt", [([7, 8], "a"), ([9], "b")])
    options = {
        "train_datasets": [{"db": [str(txt)], "img": [str(img)], "tasks": ["mrc"]}],
        "val_datasets": [],
    }
    config = make_config(conf_th=-1, num_bb=4, compressed_db=True, **options)
    assert RunData(load_config(config)).train[0].dataset.lens == [6, 5]
    cli("pretrain", "--config", config)
    assert final_weights(tmp_path / "run")["region_classifier.net.3.bias"].shape == (4,)


def test_shipped_sizes_and_recipes():
    sizes = [
        read_model_config(name)
        for name in ("tiny", "small", "/src/config/uniter-base.json", "large")
    ]
    assert [(s.num_hidden_layers, s.hidden_size) for s in sizes] == [
        (2, 128),
        (4, 256),
        (12, 768),
        (24, 1024),
    ]
    for path in (ROOT / "config").glob("*.json"):
        if not path.stem.startswith("uniter-") and "task" not in read_config_values(path.stem):
            assert load_config(path.stem).train_datasets


def test_data_that_a_task_cannot_use(refused, make_config, tmp_path):
    img = write_images(tmp_path / "img", {"a": image_arrays(3)})
    dataset = {
        "db": [str(write_captions(tmp_path / "txt", [([7], "a"), ([8], "a")]))],
        "img": [str(img)],
    }
    for entry, expected in (
        ({"tasks": ["mrc"]}, "has no soft_labels"),
        ({"tasks": ["itm"]}, "a single image"),
        ({"tasks": ["mlm", "mrfr"], "mix_ratio": [1]}, "2 tasks but 1 mix_ratio"),
    ):
        config = make_config(train_datasets=[dataset | entry], val_datasets=[])
        assert expected in refused("pretrain", "--config", config)


def test_the_released_form_of_a_users_task_trains(make_config, tmp_path):
    example = ROOT / "tests/released/v1/word_order_task.py"
    config = make_config(tasks=["word_order"], plugins=[str(example)], num_train_steps=150)
    launch("python", 1, PRETRAIN, "--config", config)  # apart, as today's example has its name
    assert logged(tmp_path / "run", "val")[-1]["accuracy"] > 0.9
    assert final_weights(tmp_path / "run")["task_heads.word_order.weight"].shape == (2, 32)
