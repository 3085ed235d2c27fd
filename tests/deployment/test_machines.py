import importlib.util
import os
import subprocess
import sys
import types

import pytest
import torch

from tests.support import ROOT, launch, logged

pytestmark = pytest.mark.slow


def test_doctor_reports_each_part(cli):
    printed = cli("doctor")
    for subject in (torch.__version__, "CUDA", "GPU", "Horovod", "apex", "shared memory"):
        assert subject in printed


def test_doctor_does_a_real_all_reduce(horovod):
    printed = launch("horovodrun", 2, "-m", "uniter", "doctor").stdout
    assert "Gloo yes" in printed and "2 ranks under Horovod: correct" in printed


@pytest.mark.skipif(importlib.util.find_spec("apex") is not None, reason="apex is installed")
def test_without_apex_the_alternative_is_named(refused, make_config):
    assert "Use adamw" in refused("pretrain", "--config", make_config(optim="fused_lamb"))


@pytest.mark.parametrize("optim", ["fused_adam", "fused_lamb"])
def test_apex_is_called_as_it_expects(cli, make_config, monkeypatch, tmp_path, optim):
    """A stand-in, as apex needs a GPU: it has apex's signatures, and its step count per group."""
    built = []

    class FusedAdam(torch.optim.AdamW):
        def __init__(self, params, lr, betas, eps, adam_w_mode=True):
            super().__init__(params, lr, betas, eps)
            built.append(self)

        def step(self):
            for group in self.param_groups:
                group["step"] = group.get("step", 0) + 1
            super().step()

    class FusedLAMB(FusedAdam):
        def __init__(self, params, lr, betas, eps, max_grad_norm=1.0):
            super().__init__(params, lr, betas, eps)
            assert max_grad_norm == 5

    module = types.SimpleNamespace(FusedAdam=FusedAdam, FusedLAMB=FusedLAMB)
    monkeypatch.setitem(sys.modules, "apex.optimizers", module)
    for steps in (10, 20):
        cli("pretrain", "--config", make_config(optim=optim, num_train_steps=steps))
    assert [group["step"] for group in built[-1].param_groups] == [20, 20]
    assert isinstance(built[-1], FusedLAMB) == (optim == "fused_lamb")
    assert logged(tmp_path / "run")[-1]["loss"] < logged(tmp_path / "run")[0]["loss"]


def test_the_image_build_fails_if_torch_changes(tmp_path):
    metadata = tmp_path / "torch-2.10.0a0.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Name: torch\nVersion: 2.10.0a0\n")

    def guarded(*command):
        env = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
        script = ROOT / "scripts/docker/keep_torch.sh"
        return subprocess.run([script, *command], env=env, capture_output=True, text=True)

    assert guarded("true").returncode == 0
    changed = guarded("sed", "-i", "s/2.10.0a0/2.13.0/", metadata)
    assert changed.returncode == 1 and "changed torch from 2.10.0a0" in changed.stderr
