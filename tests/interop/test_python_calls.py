import os
import signal
import sys

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import uniter
from tests.conftest import scenes_config
from tests.support import ROOT, final_weights, largest_difference, launch, logged
from uniter.errors import RunStopped
from uniter.training.trainer import Trainer
from uniter_data import InputError

pytestmark = pytest.mark.slow


def test_a_path_a_dict_and_a_recipe_train_as_the_command_does(cli, make_config, corpus, tmp_path):
    cli("pretrain", "--config", make_config(n_workers=2))
    keys = scenes_config(corpus, tmp_path / "dict")
    runs = [
        uniter.pretrain(make_config(), output_dir=tmp_path / "file", seed=np.int64(42)),
        uniter.pretrain(keys),
        uniter.pretrain(
            "flickr8k-mlm", **keys | {"output_dir": tmp_path / "recipe"}, warmup_steps=2
        ),
    ]
    for run in runs:
        assert largest_difference(final_weights(run.path), final_weights(tmp_path / "run")) == 0
        assert run.metrics["val/scenes/mlm/loss"] == logged(tmp_path / "run", "val")[-1]["loss"]
    assert runs[0].model.score("a red circle") == uniter.load(tmp_path / "run").score(
        "a red circle"
    )
    assert uniter.pretrain(keys).history == runs[1].history == uniter.Run(runs[1].path).history


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"learning_rat": 1}, "learning_rate"),
        ({"seed": object()}, "cannot hold"),
        ({"model_config": ""}, "model_config is required"),
        ({"checkpoint": "absent.pt"}, "does not exist"),
    ],
)
def test_mistakes_raise(make_config, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        uniter.pretrain(make_config(), **keys)
    assert not (tmp_path / "run").exists()


def test_an_interrupt_saves_and_raises_and_the_call_continues(make_config, monkeypatch):
    step, handler = Trainer.train_step, signal.getsignal(signal.SIGINT)

    def interrupted(self, update, *args):
        if update.step == 7:
            os.kill(os.getpid(), signal.SIGINT)
        return step(self, update, *args)

    monkeypatch.setattr(Trainer, "train_step", interrupted)
    with pytest.raises(RunStopped):
        uniter.pretrain(make_config())
    assert signal.getsignal(signal.SIGINT) == handler
    assert uniter.pretrain(make_config()).step == 30


@pytest.mark.long
def test_a_script_trains_twice_under_a_launcher(make_config, tmp_path):
    (script := tmp_path / "seeds.py").write_text(
        "import sys, uniter\n"
        "for seed in 1, 2:\n"
        "    run = uniter.pretrain(sys.argv[1], seed=seed, output_dir=f'{sys.argv[2]}/{seed}')\n"
        "    assert run.step == 5\n"
    )
    done = launch("torchrun", 2, script, make_config(num_train_steps=5), tmp_path)
    assert done.stdout.count("2 ranks") == 2


@pytest.mark.long
def test_the_example_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    notebook = nbformat.read(ROOT / "examples/train_in_a_notebook.ipynb", 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = "".join(str(cell.get("outputs")) for cell in notebook.cells)
    assert "image/png" in shown and "error:" not in shown
    assert uniter.Run(tmp_path / "notebook/colour").metrics["val/data/classify/accuracy"] > 0.8
    assert (tmp_path / "notebook/compared/runs.csv").exists()
