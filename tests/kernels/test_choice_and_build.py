import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import uniter
from tests.support import long, read_json
from uniter_model import ModelError
from uniter_model.kernels import choice, packed_attention

pytestmark = pytest.mark.slow

# In KiB for one block, by compute capability, from NVIDIA's programming guide.
SHARED_MEMORY = {"80": 163, "86": 99, "89": 99, "90": 227, "100": 227, "120": 99}


@pytest.mark.parametrize("capability", ["86", "90", *map(long, ("80", "89", "100", "120"))])
def test_the_kernels_compile_and_fit_shared_memory(triton, capability):
    flags = [] if capability == "90" else ["--quick"]
    printed = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("build.py"), capability, *flags],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    built = list(map(json.loads, printed.splitlines()))
    assert {each["sm"] for each in built} == {capability}
    assert len({each["kernel"] for each in built}) == 3
    assert max(each["shared"] for each in built) <= SHARED_MEMORY[capability] << 10


@pytest.mark.parametrize("opening", ["import triton", "sys.modules['triton'] = None"])
def test_a_run_ends_quietly_with_triton_and_without(triton, make_config, opening):
    script = f"import sys; {opening}; from uniter.cli.main import main\n"
    script += "sys.exit(main(sys.argv[1:]))"
    config = make_config(tasks=["itm"], static_shapes=True, num_train_steps=2)
    command = [sys.executable, "-c", script, "pretrain", "--config", config]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Finished" in done.stdout and done.stderr == ""


def test_triton_is_opt_in(monkeypatch):
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    monkeypatch.setattr(choice, "triton_unsupported_reason", lambda device: None)
    cases = [(gpu, True), (gpu, False), (cpu, True)]
    for value, expected in (("", [1, 0, 0]), ("plain", [0, 0, 0]), ("Triton", [1, 1, 1])):
        monkeypatch.setenv("UNITER_KERNELS", value)
        assert [choice.uses_triton(*case) for case in cases] == expected
    monkeypatch.setattr(
        choice, "triton_unsupported_reason", lambda device: "Triton is not installed"
    )
    with pytest.raises(ModelError, match="not installed"):
        choice.uses_triton(gpu)


def test_a_wrong_choice_is_refused_before_anything_is_written(
    refused, make_config, monkeypatch, tmp_path
):
    monkeypatch.setenv("UNITER_KERNELS", "tritn")
    assert "auto, triton, plain" in refused("pretrain", "--config", make_config())
    assert not (tmp_path / "run").exists()


def test_evaluation_and_scoring_run_on_the_kernels(triton_kernels, cli, monkeypatch, tmp_path):
    stored = Path(__file__).parent.parent / "released/v1"
    monkeypatch.delattr(packed_attention, "_banded_attention")
    model = uniter.load(stored / "run", img_db=stored / "img_db")
    with monkeypatch.context() as patch:
        patch.delattr("uniter_model.backbone.RowGrid")
        data = ["--txt_db", stored / "txt_db", "--img_db", stored / "img_db", "--no_shuffled"]
        cli("eval-mlm", "--checkpoint", stored / "run", *data, "--output_dir", tmp_path)
        score = model.score("a red cat", "0.npz")
    found, expected = read_json(tmp_path / "metrics.json"), read_json(stored / "eval_metrics.json")
    assert found["image"]["nll"] == pytest.approx(expected["image"]["nll"], abs=1e-5)
    monkeypatch.setenv("UNITER_KERNELS", "plain")
    assert score.log_probs == pytest.approx(model.score("a red cat", "0.npz").log_probs, abs=1e-5)
