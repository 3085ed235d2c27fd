"""Compiled layers, activation checkpointing and the local start."""

from itertools import islice

import numpy as np
import pytest
import torch

from tests.support import assert_near, final_weights, largest_difference
from uniter.config.files import load_config
from uniter.distributed.base import Engine
from uniter.training.pretrain import build_trainer
from uniter_data import Row, pack_rows
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.kernels.attention import attention_weights
from uniter_model.layer_wrappers import compile_layers
from uniter_model.local_init import attend_to_neighbours

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def gradients(config):
    trainer = build_trainer(load_config(config), Engine(), None)
    torch.manual_seed(0)
    _, (batch,), _ = next(trainer.updates())
    trainer.model(batch, "mlm").mean().backward()
    return {name: p.grad for name, p in trainer.model.named_parameters() if p.grad is not None}


@pytest.mark.long
def test_a_compiled_run_gives_the_eager_weights(cli, make_config, tmp_path):
    options = {"dropout": 0, "num_train_steps": 3, "learning_rate": 1e-4, "val_datasets": []}
    assert "Static shapes" in cli("pretrain", "--config", make_config(compile=True, **options))
    cli("pretrain", "--config", make_config("eager", **options))
    assert_near(final_weights(tmp_path / "run"), final_weights(tmp_path / "eager"), 1e-5)


@pytest.mark.long
def test_a_compiled_run_resumes_exactly(cli, make_config, tmp_path):
    options = {"compile": True, "num_train_steps": 8, "save_steps": 4}
    cli("pretrain", "--config", make_config(**options))
    whole = final_weights(tmp_path / "run")
    (tmp_path / "run/checkpoints/step_8").rename(tmp_path / "aside")
    assert "Resuming" in cli("pretrain", "--config", make_config(**options))
    assert largest_difference(final_weights(tmp_path / "run"), whole) == 0


def test_all_layers_and_batches_share_two_compilations(make_config):
    graphs = []
    trainer = build_trainer(load_config(make_config(static_shapes=True)), Engine(), None)
    compile_layers(
        trainer.model.uniter.encoder.layer, lambda graph, _: graphs.append(graph) or graph
    )
    trainer.train_step(*next(updates := trainer.updates())[:2], False)
    assert len(graphs) == 2  # the last layer computes fewer tokens
    for update, batches, _ in islice(updates, 12):
        trainer.train_step(update, batches, False)
    assert len(graphs) == 2


def test_activation_checkpointing_changes_no_gradient(make_config):
    assert_near(gradients(make_config(activation_checkpointing=True)), gradients(make_config()), 0)


@torch.no_grad()
def test_the_local_start_attends_to_neighbours():
    torch.manual_seed(0)
    model = UniterForPretraining(UniterConfig(99, 128, 1, 2, 8)).uniter.eval()
    attend_to_neighbours(model)
    hidden, layout = model.embed(pack_rows([Row(np.arange(20))]))
    attention = model.encoder.layer[0].attention.self
    query, key, *_ = attention.attention_inputs(hidden, layout)
    favourites = attention_weights(query, key, layout.bias)[0, :, 1:-1].argmax(2)
    assert favourites.tolist() == [list(range(18)), list(range(2, 20))]
