"""Learning, resuming and waiting on a GPU."""

import signal
from itertools import islice

import numpy as np
import pytest
import torch

from tests.gpu import simulated
from tests.gpu.test_ranks import RANK
from tests.support import (
    DEVICE,
    ROOT,
    final_weights,
    image_arrays,
    largest_difference,
    logged,
    read_json,
    write_captions,
    write_images,
)
from tests.training.processes import last_step, running, wait_until
from uniter.config.files import load_config
from uniter.distributed.base import Engine
from uniter.training.pretrain import build_trainer
from uniter_data import TxtTokLmdb
from uniter_model.kernels.choice import triton_unsupported_reason

on_a_real_gpu = pytest.mark.skipif(simulated.is_wanted(), reason="too long for the simulated GPU")
MODES = {
    "auto": {},
    "fp16": {"precision": "fp16"},
    "compile": {"compile": True},
    "checkpointing": {"activation_checkpointing": True},
}


@pytest.fixture(scope="module")
def memorable(corpus, tmp_path_factory):
    """Three images, each with a word, a feature and a class of its own: every task can learn it."""
    folder, images = tmp_path_factory.mktemp("memorable"), {}
    for n in range(3):
        own = np.eye(3)[[n] * (2 + n)]
        images[str(n)] = image_arrays(len(own)) | {"features": own * 4, "soft_labels": own}
    captions = [([10 + n % 3] * (2 + n % 4), str(n % 3)) for n in range(64)]
    txt = write_captions(folder / "txt", captions, TxtTokLmdb(corpus / "val_db").vocabulary)
    return {"db": str(txt), "img": str(write_images(folder / "img", images))}


@on_a_real_gpu
@pytest.mark.parametrize("static", [False, True], ids=["plain", "static"])
@pytest.mark.parametrize("mode", MODES)
def test_the_objectives_learn_and_resume(cli, make_config, memorable, tmp_path, mode, static):
    ratios = {"itm": 6, "mlm": 1, "mrfr": 1, "mrc": 1, "mrckl": 1, "blind_mlm": 1, "caption": 1}
    ratios = {"mlm": 1} if mode == "compile" else ratios  # each task compiles anew
    dataset = memorable | {"tasks": list(ratios)}
    options = {"static_shapes": static, "n_workers": 2, "valid_steps": 20, **MODES[mode]}
    options |= {"train_datasets": dataset | {"mix_ratio": list(ratios.values())}}
    for steps in (1, 300):
        config = make_config(
            val_datasets=dataset, num_train_steps=steps, warmup_steps=20, **options
        )
        printed = cli("pretrain", "--config", config)
        assert torch.cuda.get_device_name() in printed
    for task in ratios:
        first, *_, last = logged(tmp_path / "run", "val", task=task)
        assert last["loss"] < 0.8 * first["loss"], task
        assert task != "itm" or (last["accuracy"] > 0.75 and last["ot_loss"] < first["ot_loss"])


@on_a_real_gpu
@pytest.mark.parametrize("static", [False, True], ids=["plain", "static"])
def test_tasks_with_files_of_their_own_learn(cli, make_uneven, other_tasks, tmp_path, static):
    options = {"precision": "auto", "dropout": 0.1, "num_train_steps": 80, "log_steps": 20}
    cli("pretrain", "--config", make_uneven(static_shapes=static, **other_tasks, **options))
    for dataset in other_tasks["train_datasets"]:
        first, *_, last = logged(tmp_path / "run", task=dataset["tasks"])
        assert last["loss"] < first["loss"], dataset


@pytest.mark.parametrize("static", [False, True], ids=["plain", "static"])
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_an_update_never_waits_for_the_gpu(make_uneven, precision, static):
    config = make_uneven(static_shapes=static, precision=precision, dropout=0.1, num_train_steps=36)
    trainer = build_trainer(load_config(config), Engine(), None)
    updates = trainer.updates()
    for update, batches, _ in islice(updates, 28):
        trainer.train_step(update, batches, stop=False)
    for update, batches, _ in updates:
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.train_step(update, batches, stop=False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    trainer.meter.read_back()
    assert trainer.step == 36 and all(h.norms[-1] > 0 for h in trainer.meter.health.values())


@pytest.mark.parametrize("optim", ["fused_adam", "fused_lamb"])
def test_real_apex_learns_and_resumes(cli, make_config, tmp_path, optim):
    pytest.importorskip("amp_C", reason="NVIDIA's apex is not installed")
    for steps in (30, 60):
        cli(
            "pretrain",
            "--config",
            make_config(optim=optim, num_train_steps=steps, static_shapes=True),
        )
    assert logged(tmp_path / "run")[-1]["loss"] < logged(tmp_path / "run")[0]["loss"]


@pytest.mark.long
def test_a_killed_run_resumes(cli, make_uneven, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    options = {"static_shapes": True, "dropout": 0.1, "learning_rate": 2e-4, "n_workers": 2}
    options |= {"num_train_steps": 30, "save_steps": 5, "log_steps": 1}
    cli("pretrain", "--config", make_uneven("whole", **options))
    config, run = make_uneven(**options), tmp_path / "run"
    with running("python", 1, config, script=RANK) as process:
        wait_until(lambda: last_step(run) > 12)
    assert process.wait() == -signal.SIGKILL
    assert "Resuming" in cli("pretrain", "--config", config)
    assert largest_difference(final_weights(run), final_weights(tmp_path / "whole")) < 1e-4


@pytest.mark.parametrize("kernels", ["plain", "triton"])
def test_the_reference_figures_hold_on_a_gpu(
    cli, reference, flickr, tmp_path, monkeypatch, kernels
):
    if kernels == "triton" and (simulated.is_wanted() or triton_unsupported_reason(DEVICE)):
        pytest.skip("Triton does not run on a GPU here")
    monkeypatch.setenv("UNITER_KERNELS", kernels)
    model = [
        "--checkpoint",
        reference / "model_step_0.pt",
        "--model_config",
        reference / "model.json",
    ]
    cli(
        "eval-mlm",
        *model,
        "--txt_db",
        flickr / "txt_db",
        "--img_db",
        flickr / "img_db",
        "--output_dir",
        tmp_path,
    )
    expected = read_json(reference / "mlm_eval.json")["image"]["nll"]
    assert read_json(tmp_path / "metrics.json")["image"]["nll"] == pytest.approx(expected, abs=1e-4)
