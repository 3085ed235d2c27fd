"""What lets a new task be added without an edit elsewhere."""

import ast
import graphlib
from collections import defaultdict

import numpy as np
import torch

from tests.support import ROOT, final_weights
from uniter.checkpoints.restore import restore_model
from uniter.engines.base import Engine
from uniter.execution.device import Compute
from uniter.execution.loop import Loop, Reading
from uniter.tasks import register_task
from uniter.tasks.pretraining.mlm import MlmTask
from uniter_data import ConcatDatasetWithLens, Regions, Row, RowDataset, pack_rows


def test_the_applications_parts_import_one_way():
    imports = defaultdict(set)
    for file in (ROOT / "uniter").glob("*/**/*.py"):
        part = file.relative_to(ROOT).parts[1]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("uniter."):
                imports[part] |= {node.module.split(".")[1]} - {part}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("reports") < order.index("evaluation") < order.index("training")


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
    readings = [Reading(joined, model, first_ids), Reading(Numbers([9, 3]), model, first_ids)]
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
