"""Two ranks at a static shape: over NCCL on a GPU, and over Gloo otherwise."""

import os

import pytest

from tests.support import DEVICE, ROOT, final_weights, largest_difference, launch, logged

ENVIRONMENT = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES")}
RANK = ROOT / "tests/gpu/rank.py"


@pytest.mark.parametrize("kind", ["horovodrun", "torchrun"])
def test_two_static_ranks_equal_one_plain_process(request, cli, make_uneven, tmp_path, kind):
    if kind == "horovodrun":
        request.getfixturevalue("horovod")
        if DEVICE.type == "cuda" and not pytest.importorskip("horovod.torch").nccl_built():
            pytest.skip("Horovod lacks NCCL: HOROVOD_GPU_OPERATIONS=NCCL make horovod")
    tasks = ["itm", "mlm", "mrfr", "mrckl", "caption", "blind_mlm", "squared"]
    options = {"tasks": tasks, "plugins": str(RANK.with_name("user_tasks.py"))}
    options |= {"num_train_steps": 36}
    cli("pretrain", "--config", make_uneven("plain", gradient_accumulation_steps=4, **options))
    config = make_uneven(static_shapes=True, **options)
    done = launch(kind, 2, RANK, "pretrain", "--config", config, env=ENVIRONMENT)
    assert "2 ranks" in done.stdout and "replayed as CUDA graphs" in done.stdout
    runs = tmp_path / "run", tmp_path / "plain"
    assert {line["task"] for line in logged(runs[0])} == set(tasks)
    assert largest_difference(*map(final_weights, runs)) < 1e-4
