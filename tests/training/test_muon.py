import shutil

import pytest
import torch

from tests.support import PRETRAIN, final_weights, largest_difference, launch, logged, long
from uniter.config.files import load_config
from uniter.distributed.base import Engine
from uniter.training import muon
from uniter.training.muon import Muon, orthogonalised
from uniter.training.pretrain import build_trainer

pytestmark = pytest.mark.slow

SHAPES = [(24, 24), (24, 48), (48, 24), (24, 24), (8, 70)]


def moves(build):
    """How far five steps on fixed gradients move each matrix."""
    generator = torch.Generator().manual_seed(0)
    start = [torch.randn(shape, generator=generator) for shape in SHAPES]
    parameters = [torch.nn.Parameter(matrix.clone()) for matrix in start]
    optimizer = build(parameters)
    for _ in range(5):
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        optimizer.step()
    return [parameter.detach() - matrix for parameter, matrix in zip(parameters, start)]


def ours(dtype):
    return moves(lambda p: Muon([{"params": p, "muon": True}], dtype, lr=0.02, weight_decay=0.3))


def pytorchs():
    options = {"momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    return moves(lambda p: torch.optim.Muon(p, lr=0.02, weight_decay=0.3, **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_step_is_pytorchs_within_its_rounding(dtype):
    for found, expected in zip(ours(dtype), pytorchs()):
        assert (found - expected).norm() < 0.02 * expected.norm()


def test_the_step_is_pytorchs_when_that_keeps_float32(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    torch.testing.assert_close(ours(torch.float32), pytorchs(), rtol=0, atol=2e-6)


def test_stacking_matrices_changes_nothing(monkeypatch):
    together = ours(torch.float32)
    monkeypatch.setattr(muon, "_STACKED_ELEMENTS", 1)
    torch.testing.assert_close(ours(torch.float32), together, rtol=0, atol=2e-6)


def test_singular_values_end_near_one_and_zero_stays_zero():
    matrices = torch.randn(3, 16, 40, generator=torch.Generator().manual_seed(0))
    matrices *= torch.tensor([1e-4, 1e3, 0])[:, None, None]
    values = torch.linalg.svdvals(orthogonalised(matrices, torch.float32))
    assert values[:2].min() > 0.6 and values[:2].max() < 1.25 and not values[2].any()


def test_it_takes_the_hidden_matrices_and_leaves_idle_heads_alone(make_config):
    config = load_config(make_config(optim="muon", tasks=["mlm", "itm"], weight_decay=0.5))
    trainer = build_trainer(config, Engine(), None)
    heads = {"mlm": trainer.model.word_head.transform, "itm": trainer.model.itm_output}
    seen = set()
    for update, batches, _ in trainer.updates():
        before = {task: [p.clone() for p in head.parameters()] for task, head in heads.items()}
        trainer.train_step(update, batches, stop=False)
        moved = {t for t in heads if not all(map(torch.equal, before[t], heads[t].parameters()))}
        assert moved == {update.task_dataset.task.name}
        if len(seen := seen | moved) == 2 and update.step > 8:
            break
    tensors, _ = trainer.stepper.optimizer.state_dict()
    taken = {name.removesuffix("/momentum") for name in tensors if name.endswith("/momentum")}
    assert {name for name in taken if ".encoder." not in name} == {
        "cls.predictions.transform.dense.weight",
        "uniter.img_embeddings.img_linear.weight",
    }
    assert len(taken) == 2 + 2 * 6


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "bf16", "muon_precision": "bf16"}, {"precision": "fp16"}],
    ids=["fp32", "bf16", "fp16"],
)
def test_it_learns_and_resumes_bit_for_bit(cli, make_mixed, tmp_path, options):
    keys = {"optim": "muon", "learning_rate": 1e-2, "embedding_lr_mul": 2, "keep_checkpoints": -1}
    config, run = make_mixed(tasks=["mlm", "mrfr"], **keys, **options), tmp_path / "run"
    cli("pretrain", "--config", config)
    whole, losses = final_weights(run), [line["loss"] for line in logged(run, task="mlm")]
    assert losses[-1] < 0.75 * losses[0]
    for step in (20, 25, 30):
        shutil.rmtree(run / f"checkpoints/step_{step}")
    assert "Resuming" in cli("pretrain", "--config", config)
    assert largest_difference(final_weights(run), whole) == 0


@pytest.mark.parametrize(("kind", "ranks"), [long("horovodrun", 2), ("torchrun", 3)])
def test_any_number_of_ranks_gives_the_same_model(horovod, cli, make_mixed, tmp_path, kind, ranks):
    keys = {"optim": "muon", "batches_per_update": 3, "num_train_steps": 16}
    cli("pretrain", "--config", make_mixed("alone", **keys))
    launch(kind, ranks, PRETRAIN, "--config", make_mixed(**keys))
    assert largest_difference(*(final_weights(tmp_path / run) for run in ("run", "alone"))) < 1e-5


def test_embedding_lr_mul_scales_only_the_word_embeddings(make_config):
    def first_move(factor):
        config = load_config(make_config(embedding_lr_mul=factor))
        trainer = build_trainer(config, Engine(), None)
        before = {name: p.detach().clone() for name, p in trainer.model.named_parameters()}
        trainer.train_step(*next(trainer.updates())[:2], stop=False)
        return {name: p.detach() - before[name] for name, p in trainer.model.named_parameters()}

    plain, words = first_move(1), "uniter.embeddings.word_embeddings.weight"
    assert plain[words].any()
    torch.testing.assert_close(first_move(3), plain | {words: 3 * plain[words]})
