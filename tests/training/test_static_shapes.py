"""`static_shapes` as it runs on a CPU. tests/gpu has the replayed form."""

import shutil
import signal

import pytest
import torch

from tests.support import final_weights, largest_difference, logged
from tests.training.processes import last_step, log_without_timing, running, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation_checkpointing": True},
        pytest.param({"compile": True, "tasks": ["caption"]}, marks=pytest.mark.long),
    ],
    ids=["eager", "checkpointing", "compile"],
)
def test_the_weights_are_the_plain_runs(cli, make_mixed, tmp_path, options):
    torch.compiler.reset()
    cli("pretrain", "--config", make_mixed("plain", dropout=0, **options | {"compile": False}))
    printed = cli("pretrain", "--config", make_mixed(dropout=0, static_shapes=True, **options))
    assert "without CUDA graphs" in printed
    assert largest_difference(*(final_weights(tmp_path / run) for run in ("run", "plain"))) < 1e-4
    assert logged(tmp_path / "run")[-1]["plain_batches"] == 0
    assert "plain_batches" not in logged(tmp_path / "plain")[-1]


def test_with_dropout_a_killed_run_resumes_bit_for_bit(cli, make_mixed, tmp_path):
    options = {"static_shapes": True, "num_train_steps": 40, "log_steps": 1, "save_steps": 3}
    cli("pretrain", "--config", make_mixed("whole", **options))
    config, run = make_mixed(**options), tmp_path / "run"
    with running("python", 1, config) as process:
        wait_until(lambda: last_step(run) > 10)
    assert process.wait() == -signal.SIGKILL
    assert "Resuming" in cli("pretrain", "--config", config)
    assert largest_difference(final_weights(run), final_weights(tmp_path / "whole")) == 0
    assert log_without_timing(run) == log_without_timing(tmp_path / "whole")


def test_the_key_may_change_on_resuming_only_without_dropout(cli, refused, make_config, tmp_path):
    options = {"num_train_steps": 4, "save_steps": 2}
    for name, dropout in (("run", 0), ("dropping", 0.1)):
        cli("pretrain", "--config", make_config(name, dropout=dropout, **options))
        shutil.rmtree(tmp_path / name / "checkpoints/step_4")
    assert "Resuming" in cli("pretrain", "--config", tmp_path / "run.json", "--static_shapes")
    message = refused("pretrain", "--config", tmp_path / "dropping.json", "--static_shapes")
    assert "static_shapes was False, is now True" in message
