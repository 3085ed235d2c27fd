"""What a run chooses for itself on a GPU, and what it leaves behind."""

import gc
import weakref

import numpy as np
import pytest
import torch

import uniter
from tests.gpu.conftest import train_for
from tests.support import (
    DEVICE,
    final_weights,
    image_arrays,
    largest_difference,
    long,
    read_json,
    write_captions,
    write_images,
    write_json,
)
from uniter.training import messages
from uniter.training.trainer import Trainer
from uniter_data import RegionRule, TxtTokLmdb
from uniter_model.kernels.choice import triton_unsupported_reason


@pytest.mark.parametrize(
    "options",
    [long({}), {"optim": "muon", "precision": "fp16", "n_workers": 1}],
    ids=["adamw", "muon"],
)
def test_finished_runs_leave_no_model_alive(make_uneven, monkeypatch, options):
    models, real_train = [], Trainer.train

    def train(trainer):
        models.extend(map(weakref.ref, [*trainer.model.modules(), *trainer.model.parameters()]))
        real_train(trainer)

    monkeypatch.setattr(Trainer, "train", train)
    monkeypatch.setattr(gc, "collect", lambda: 0)
    gc.disable()
    try:
        for number in range(5):
            keys = {"tasks": ["itm", "mlm"], "static_shapes": True, "num_train_steps": 5}
            uniter.pretrain(make_uneven(f"run{number}", **keys | options))
        assert len(models) > 5 and [type(ref()) for ref in models if ref() is not None] == []
    finally:
        gc.enable()


def test_loaders_share_one_stream_for_their_copies(make_uneven, monkeypatch):
    train_for(make_uneven(), 1)
    monkeypatch.delattr(torch.cuda, "Stream")
    assert train_for(make_uneven(), 1).step == 1


def test_fp32_is_not_tf32_even_where_the_environment_allows_it(cli, make_uneven, tmp_path):
    def train(name, allows_tf32, precision="fp32"):
        torch.backends.cuda.matmul.allow_tf32 = allows_tf32  # as NVIDIA's images have it
        try:
            cli("pretrain", "--config", make_uneven(name, precision=precision, num_train_steps=4))
            assert torch.backends.cuda.matmul.allow_tf32 == allows_tf32
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False
        return final_weights(tmp_path / name)

    exact = train("exact", False)
    assert largest_difference(train("allowed", True), exact) < 1e-5
    assert largest_difference(train("asked", False, "tf32"), exact) > 1e-5


def test_muon_takes_bf16_but_a_run_keeps_what_it_began_with(cli, make_uneven, tmp_path):
    def recorded(name, **keys):
        keys = {"optim": "muon", "precision": "auto", "num_train_steps": 1} | keys
        cli("pretrain", "--config", make_uneven(name, **keys))
        return read_json(tmp_path / name / "run.json")["outcome"]["muon_precision"]

    assert recorded("new") == "bf16" and recorded("exact", precision="fp32") == "fp32"
    assert recorded("old", muon_precision="fp32") == recorded("old", num_train_steps=2) == "fp32"


@pytest.mark.parametrize(
    ("most_regions", "kernel"),
    [(100, "Triton's transport on 62 × 100"), (300, "PyTorch's transport on 62 × 300")],
)
def test_capacities_end_at_the_datas_bounds(
    corpus, tmp_path, monkeypatch, capsys, most_regions, kernel
):
    """UNITER's own limits fit the transport kernel's tile, and the log says what runs."""
    monkeypatch.delenv("UNITER_KERNELS", raising=False)
    counts = np.linspace(10, most_regions, 12).astype(int)
    images = {str(n): image_arrays(count) for n, count in enumerate(counts)}
    images = write_images(tmp_path / "img", images, rule=RegionRule(max_bb=300))
    captions = [([7] * (5 + 5 * n), str(n)) for n in range(12)]
    txt = write_captions(tmp_path / "txt", captions, TxtTokLmdb(corpus / "val_db").vocabulary)
    dataset = {"db": str(txt), "img": str(images), "tasks": "itm"}
    keys = {"model_config": "tiny", "train_datasets": dataset, "static_shapes": True}
    trainer = train_for(write_json(tmp_path / "c.json", keys | {"output_dir": "unused"}), 0)
    messages._announce_static_shapes(trainer)
    if not triton_unsupported_reason(DEVICE):
        assert kernel in capsys.readouterr().out
    assert trainer.stepper.plans["itm"].shape.maxima["max_num_bb"] == most_regions
