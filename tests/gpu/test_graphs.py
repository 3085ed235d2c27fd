"""Updates at a static shape, replayed as CUDA graphs."""

import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch

from tests.gpu import simulated
from tests.gpu.conftest import OBJECTIVES
from tests.support import ROOT, final_weights, largest_difference, logged, long
from tests.training.processes import TIMING
from uniter.config.files import load_config
from uniter.distributed.base import Engine
from uniter.runtime.graphs import Stages
from uniter.runtime.operators import OperatorLog
from uniter.training.pretrain import build_trainer
from uniter_data.batching import capacities

PLUGINS = [
    str(Path(__file__).with_name("user_tasks.py")),
    str(ROOT / "examples/word_order_task.py"),
]
RESUMED = 0 if simulated.is_wanted() else 1e-4  # some CUDA kernels add in varying order


@pytest.fixture
def same_as_plain(cli, make_uneven, tmp_path):
    """Trains both ways, compares weights and logs, and returns what the static run printed."""

    def compare(**options):
        cli("pretrain", "--config", make_uneven("plain", **options | {"compile": False}))
        printed = cli("pretrain", "--config", make_uneven(static_shapes=True, **options))
        runs = tmp_path / "run", tmp_path / "plain"
        assert largest_difference(*map(final_weights, runs)) < 1e-4
        for found, expected in zip(*map(logged, runs), strict=True):
            names = expected.keys() - TIMING - {"split", "dataset", "task"}
            assert {n: found[n] for n in names} == pytest.approx(
                {n: expected[n] for n in names}, rel=1e-3, abs=1e-4
            )
        return printed

    return compare


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tasks": ["caption", "blind_mlm"], "pool_unseen_tokens": True},
        {"tasks": ["itm", "mrc"], "itm_ot_lambda": 0, "optim": "adamax"},
        {"optim": "muon", "embedding_lr_mul": 2, "decay": "wsd"},
    ],
    ids=["objectives", "captions", "adamax", "muon"],
)
def test_replayed_updates_equal_plain_ones(same_as_plain, tmp_path, options):
    printed = same_as_plain(**options)
    assert "replayed as CUDA graphs" in printed and "encoder alone" not in printed
    last = logged(tmp_path / "run")[-1]
    assert last["plain_batches"] == 0 and 0 < last["filler_share"] < 0.4


def test_tasks_with_files_of_their_own(same_as_plain, other_tasks):
    assert "encoder alone" not in same_as_plain(**other_tasks)


def test_users_tasks_run_at_one_shape_whatever_their_loss(same_as_plain, tmp_path):
    unsupported_reasons = {
        "word_order": None,
        "aware": None,
        "squared": "would count fillers",
        "gathers": "fails on fillers",
        "selects": "has a shape that depends on the data",
        "reads": "reads a value back",
        "anneals": "changes from call to call",
        "normalises": "would count fillers",
        "twice": "changes the batch",
        "frozen": "does not train the encoder",
    }
    printed = same_as_plain(
        tasks=unsupported_reasons, plugins=PLUGINS, num_train_steps=60, weight_decay=0.5
    )
    for task, reason in unsupported_reasons.items():
        (line,) = (line for line in printed.splitlines() if line.startswith(f"  {task}: "))
        assert reason in line if reason else line.endswith("rows")
        assert logged(tmp_path / "run", task=task)
    assert logged(tmp_path / "run")[-1]["plain_batches"] == 0


def test_a_batch_beyond_a_capacity_takes_the_plain_path(same_as_plain, monkeypatch, tmp_path):
    monkeypatch.setattr(capacities, "_with_margin", lambda most: most - (most > 40) * 3)
    printed = same_as_plain()
    count = logged(tmp_path / "run")[-1]["plain_batches"]
    assert 0 < count < 48 and f"{count} batches on the plain path" in printed


def test_the_triton_kernels_in_a_replayed_update(triton_kernels, same_as_plain, monkeypatch):
    monkeypatch.delenv("UNITER_KERNELS")
    sizes = {"train_batch_size": 50, "gradient_accumulation_steps": 1, "num_train_steps": 5}
    printed = same_as_plain(tasks=["itm", "caption"], **sizes)
    assert "Triton's attention" in printed and "Triton's transport" in printed


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_dropout_follows_the_batchs_seed_through_a_resume(cli, make_uneven, tmp_path, precision):
    """The resumed run does from Python what the unbroken one replays."""
    options = {"dropout": 0.2, "precision": precision, "save_steps": 10, "num_train_steps": 20}
    config, run = make_uneven(static_shapes=True, **options), tmp_path / "run"
    cli("pretrain", "--config", config)
    whole, lines = final_weights(run), logged(run)
    shutil.rmtree(run / "checkpoints/step_20")
    assert "Resuming" in cli("pretrain", "--config", config)
    assert largest_difference(final_weights(run), whole) <= RESUMED * (
        1 + 9 * (precision != "fp32")
    )
    for name in ("loss", "filler_share"):
        found, expected = ([line[name] for line in each] for each in (logged(run), lines))
        assert found == pytest.approx(expected, rel=100 * RESUMED)


@pytest.mark.parametrize("optim", ["adamw", "muon"])
def test_a_replayed_overflow_is_skipped(make_uneven, optim):
    config = make_uneven(tasks=["mlm"], static_shapes=True, precision="fp16", optim=optim)
    trainer = build_trainer(load_config(config), Engine(), None)
    scaler, updates = trainer.stepper.optimizer.scaler, trainer.updates()
    weight, moves = trainer.model.word_head.transform.dense.weight, []
    for scale in (None, 64.0, 64.0, 1e30, 64.0):
        if scale:
            scaler.update(scale)
        before = weight.detach().clone()
        trainer.train_step(*next(updates)[:2], stop=False)
        moves.append(not torch.equal(weight, before))
        assert scale != 1e30 or scaler.get_scale() == pytest.approx(5e29)
    assert moves[1:] == [True, True, False, True] and weight.isfinite().all()


@pytest.mark.parametrize(("precision", "optim"), [("bf16", "adamw"), long("fp16", "muon")])
def test_an_update_reads_nothing_back_and_has_one_shape(make_uneven, monkeypatch, precision, optim):
    """From Python, as when it is captured, each round of a stage issues the very same calls."""
    rounds, real_run = {}, Stages.run

    def logged_run(stages, parts, number):
        with OperatorLog() as log:
            real_run(stages, parts, number)
        rounds.setdefault(stages, []).append(log.calls)

    monkeypatch.setattr(Stages, "prepare", lambda stages, parts: None)
    monkeypatch.setattr(Stages, "run", logged_run)
    tasks = [*OBJECTIVES, "mrc", "blind_mlm", "caption"]
    options = {"dropout": 0.1, "precision": precision, "optim": optim, "num_train_steps": 40}
    config = load_config(make_uneven(tasks=tasks, static_shapes=True, **options))
    trainer, seen = build_trainer(config, Engine(), None), set()
    for update, batches, _ in trainer.updates():
        with OperatorLog() as log:
            trainer.train_step(update, batches, stop=False)
        assert update.task_dataset.name not in seen or not log.unsupported_reasons, (
            update.task_dataset.name
        )
        seen.add(update.task_dataset.name)
    assert len(seen) == len(tasks) < len(rounds)
    for _, second, *later in rounds.values():
        assert all(calls == second for calls in later)


def test_buckets_leave_between_the_pieces_of_the_backward_pass(make_uneven, monkeypatch):
    events, real_run = [], Stages.run

    class Recording(Engine):
        world_size = 2

        def sum_async(self, tensor, name):
            events.append((name, tensor, tensor.clone()))
            return lambda: torch.testing.assert_close(tensor, copy_of(tensor), rtol=0, atol=0)

    def copy_of(tensor):  # a bucket must not change once it has left
        return next(copy for _, sent, copy in events if sent is tensor)

    def run(stages, parts, number):
        events.append(("stage", None, None))
        real_run(stages, parts, number)

    monkeypatch.setattr(Stages, "run", run)
    monkeypatch.setattr("uniter.distributed.exchange.BUCKET_BYTES", 8192)
    config = make_uneven(tasks=["mlm"], static_shapes=True, gradient_accumulation_steps=1)
    trainer = build_trainer(load_config(config), Recording(), None)
    for update, batches, _ in islice(trainer.updates(), 3):
        events.clear()
        trainer.train_step(update, batches, stop=False)
    order = "".join(name[0] for name, *_ in events)  # agreement, stage, gradients
    assert order.count("a") == 1 and order.count("sg") == 3 and order.endswith("gs")
