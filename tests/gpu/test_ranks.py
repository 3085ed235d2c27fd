"""Two ranks at a static shape: over NCCL on a GPU, and over Gloo on the simulated one."""

import os

import pytest

from tests.gpu import simulated
from tests.support import ROOT, final_weights, largest_difference, launch, logged, long

ENVIRONMENT = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES")}
RANK = ROOT / "tests/gpu/rank.py"


@pytest.mark.parametrize("kind", ["horovodrun", long("torchrun")])
def test_two_static_ranks_equal_one_plain_process(request, cli, make_uneven, tmp_path, kind):
    if kind == "horovodrun":
        request.getfixturevalue("horovod")
        if not (simulated.is_wanted() or pytest.importorskip("horovod.torch").nccl_built()):
            pytest.skip("Horovod lacks NCCL: HOROVOD_GPU_OPERATIONS=NCCL make horovod")
    tasks = ["itm", "mlm", "mrfr", "mrckl", "caption", "blind_mlm", "squared"]
    options = {"tasks": tasks, "plugins": str(RANK.with_name("user_tasks.py"))}
    options |= {"num_train_steps": 36}
    cli("pretrain", "--config", make_uneven("plain", gradient_accumulation_steps=4, **options))
    config = make_uneven(static_shapes=True, **options)
    done = launch(kind, 2, RANK, "--config", config, env=ENVIRONMENT)
    assert "2 ranks" in done.stdout and "replayed as CUDA graphs" in done.stdout
    runs = tmp_path / "run", tmp_path / "plain"
    assert {line["task"] for line in logged(runs[0])} == set(tasks)
    assert largest_difference(*map(final_weights, runs)) < 1e-4


def test_the_host_does_not_wait_for_horovods_sums(horovod, make_uneven):
    """The simulated device also checks that each stream which reads a sum has waited for it."""
    if not simulated.is_wanted():
        pytest.skip("Horovod's own waits are not seen by torch on a real GPU")
    script = """import sys, tests.gpu.rank as rank, torch
from tests.gpu.simulated import collectives
from uniter.config.files import load_config
from uniter.training.pretrain import build_trainer
collectives.install()
trainer = build_trainer(load_config(sys.argv[1]), rank.on_the_first_gpu(), None)
for update, batches, _ in trainer.updates():
    trainer.train_step(update, batches, stop=False)
    torch.cuda.set_sync_debug_mode("error" if update.step >= 2 else "default")
print("updates:", trainer.step)"""
    config = make_uneven(tasks=["mlm"], static_shapes=True, num_train_steps=4)
    assert "updates: 4" in launch("horovodrun", 2, "-c", script, config, env=ENVIRONMENT).stdout
