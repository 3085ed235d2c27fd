"""What lets a new task be added without an edit elsewhere."""

import ast
import graphlib
import pickle
from collections import defaultdict
from functools import cache

import numpy as np
import torch

from tests.support import ROOT, final_weights
from uniter.checkpoints.restore import restore_model
from uniter.distributed.base import Engine
from uniter.runtime.device import Compute
from uniter.runtime.loop import EvalJob, Loop
from uniter.tasks import register_task
from uniter.tasks.pretraining.mlm import MlmTask
from uniter.tasks.registry import registered
from uniter_data import Batch, ConcatDatasetWithLens, Regions, Row, RowDataset, pack_rows

PACKAGES = {"uniter": "uniter", "uniter_data": "uniter_data", "uniter_model": "model"}


def source_files():
    """By module name."""
    return {
        ".".join((package, *file.relative_to(ROOT / folder).with_suffix("").parts)): file
        for package, folder in PACKAGES.items()
        for file in (ROOT / folder).rglob("*.py")
    }


@cache
def imports():
    """Each module's own modules, also those that it imports late or only for their types."""
    files, found = source_files(), {}
    for name, file in files.items():
        nodes = [n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.ImportFrom)]
        named = {f"{n.module}.{alias.name}" for n in nodes for alias in n.names}
        found[name] = (named | {node.module for node in nodes}) & files.keys()
    return found


def test_the_applications_parts_import_one_way():
    def part(module):  # these two read whole runs, and so stand above the rest of their folders
        return next((n for n in ("comparison", "hub") if f".{n}." in module), module.split(".")[1])

    parts = defaultdict(set)
    for name, imported in imports().items():
        if name.startswith("uniter.") and name.count(".") > 1:
            parts[part(name)] |= {part(m) for m in imported if m.startswith("uniter.")} - {
                part(name)
            }
    order = list(graphlib.TopologicalSorter(parts).static_order())
    assert order.index("reports") < order.index("evaluation") < order.index("training")


def test_no_two_files_import_each_other():
    assert [(a, b) for a in imports() for b in imports()[a] if a in imports()[b]] == []


def test_datasets_never_import_prepare():
    of_datasets = [used for name, used in imports().items() if ".datasets." in name]
    assert len(of_datasets) > 10
    assert [m for used in of_datasets for m in used if m.startswith("uniter_data.prepare")] == []


def test_checkpoints_and_training_import_no_task():
    own = {task.__module__ for task in registered().values()}
    for name, used in imports().items():
        assert not (name.startswith(("uniter.checkpoints", "uniter.training")) and used & own), name


def test_a_batchs_fields_are_attributes_too():
    batch = pack_rows([Row(np.array([2, 5, 3]), outputs=np.array([1]), targets=np.array([7]))])
    assert batch.keys() <= Batch.__annotations__.keys()
    for copied in (batch, batch | {"more": 1}, pickle.loads(pickle.dumps(batch))):
        assert copied.targets is copied["targets"] and copied.targets.tolist() == [7]
    assert not hasattr(batch, "region_features")


class Numbers(RowDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def sizes(self, seed):
        return np.array(self.numbers) % 7 + 1

    def row(self, index, seed):
        return Row(np.full(self.sizes(seed)[index], self.numbers[index]))


def test_the_loop_gives_each_example_once_in_input_order(trained):
    def first_ids(model, batch):
        assert not model.training and not torch.is_grad_enabled()
        return batch["token_ids"][batch["token_positions"] == 0].tolist()

    model = restore_model(trained).model.train()
    joined = ConcatDatasetWithLens([Numbers(range(20)), Numbers(range(20, 45))])
    readings = [EvalJob(joined, model, first_ids), EvalJob(Numbers([9, 3]), model, first_ids)]
    for budget, size in ((1, 100), (20, 8), (1000, 30)):
        chunks = list(Loop(Engine(), Compute(torch.device("cpu")), budget).chunks(readings, size))
        found = [[n for chunk in chunks for n in chunk[which].each()] for which in (0, 1)]
        assert found == [list(range(45)), [9, 3]] and model.training


@register_task("grown")
class Grown(MlmTask):
    def adapt_model(self, model):
        model.grow_embeddings(203, types=[0, 1, 1])


def test_grown_embeddings_resume_and_come_back(cli, make_config, trained, corpus, tmp_path):
    config = make_config(
        tasks=["grown"], checkpoint=str(trained), learning_rate=0, num_train_steps=1
    )
    cli("pretrain", "--config", config)
    assert "Resuming" in cli("pretrain", "--config", config, "--num_train_steps", 2)
    torch.save(final_weights(tmp_path / "run"), tmp_path / "bare.pt")
    generator = np.random.default_rng(0)
    for source in ([tmp_path / "run"], [tmp_path / "bare.pt", str(corpus / "micro.json")]):
        model = restore_model(*source).model
        assert (model.config.vocab_size, model.config.type_vocab_size) == (203, 3)
    regions = Regions(*(generator.random((2, n)).astype("f2") for n in (model.img_dim, 6)))
    rows = [
        Row(np.array([2, 202, 3]), regions, example=example, group=4, region_types=np.array(types))
        for example, types in ((9, [1, 1]), (9, [2, 1]), (5, [0, 1]))
    ]
    batch = pack_rows(rows)
    assert (batch["row_examples"].tolist(), batch["row_groups"].tolist()) == ([0, 0, 1], [0, 0, 0])
    usual, copied, other = model.uniter.encode(batch).chunk(3)
    torch.testing.assert_close(usual, copied)
    assert not torch.allclose(usual, other, atol=1e-3)
