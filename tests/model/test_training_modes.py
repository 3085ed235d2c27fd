"""Compiled layers, activation checkpointing and the local start."""

import numpy as np
import pytest
import torch

from benchmarks.data import caption_lengths, region_counts
from tests.support import assert_near, final_weights, largest_difference
from uniter.config.files import load_config
from uniter.engines.base import Engine
from uniter.training.pretrain import build_trainer
from uniter_data import Regions, Row, pack_rows
from uniter_data.batching.plan import plan_epoch
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.attention import attention_weights
from uniter_model.local_init import attend_to_neighbours


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def gradients(config):
    trainer = build_trainer(load_config(config), Engine(), None)
    torch.manual_seed(0)
    _, (batch,), _ = next(trainer.updates())
    trainer.model(batch, "mlm").mean().backward()
    return {name: p.grad for name, p in trainer.model.named_parameters() if p.grad is not None}


def test_compiled_layers_give_the_eager_gradients(make_config):
    options = {"dropout": 0, "train_batch_size": 460}
    assert_near(
        gradients(make_config(compile=True, **options)), gradients(make_config(**options)), 1e-6
    )


def test_a_compiled_run_resumes_exactly(cli, make_config, tmp_path):
    options = {"compile": True, "num_train_steps": 8, "save_steps": 4}
    cli("pretrain", "--config", make_config(**options))
    whole = final_weights(tmp_path / "run")
    (tmp_path / "run/checkpoints/step_8").rename(tmp_path / "aside")
    assert "Resuming" in cli("pretrain", "--config", make_config(**options))
    assert largest_difference(final_weights(tmp_path / "run"), whole) == 0


def test_an_epoch_needs_few_compilations():
    graphs = []
    model = UniterForPretraining(UniterConfig(9, 8, 3, 1, 8), img_dim=2)
    model.uniter.encoder.compile_layers(
        1024, backend=lambda graph, _: graphs.append(graph) or graph
    )
    lens, counts = caption_lengths(3000) + 2, region_counts(3000)
    plan = plan_epoch(lens + counts, 1024, seed=0)
    shapes = set()
    for indices in plan:
        rows = [
            Row(np.ones(lens[n], int), Regions(np.ones((counts[n], 2)), np.ones((counts[n], 6))))
            for n in indices
        ]
        batch = pack_rows(rows)
        shapes.add((len(rows), len(batch["token_source"])))
        assert len(model.uniter.encode(batch)) == len(batch["token_source"])
    assert len(shapes) > 40 and 1 < len(graphs) <= 10


def test_activation_checkpointing_changes_no_gradient(make_config):
    assert_near(gradients(make_config(activation_checkpointing=True)), gradients(make_config()), 0)


@torch.no_grad()
def test_the_local_start_attends_to_neighbours():
    torch.manual_seed(0)
    model = UniterForPretraining(UniterConfig(99, 128, 1, 2, 8)).uniter.eval()
    attend_to_neighbours(model)
    hidden, layout = model.embed(pack_rows([Row(np.arange(20))]))
    attention = model.encoder.layer[0].attention["self"]
    query, key = attention.project(hidden, layout.keys, attention.query, attention.key)
    favourites = attention_weights(query, key, layout.bias)[0, :, 1:-1].argmax(2)
    assert favourites.tolist() == [list(range(18)), list(range(2, 20))]
