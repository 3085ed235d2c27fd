import shutil

import pytest

from tests.support import final_weights, largest_difference, logged
from tests.training.processes import log_without_timing
from uniter.checkpoints.folder import checkpoints_of, step_of

WSD = {"decay": "wsd", "warmup_steps": 2, "save_steps": 3, "log_steps": 1, "optim": "muon"}


@pytest.fixture
def train(cli, make_config):
    def run(name, updates, **keys):
        return cli("pretrain", "--config", make_config(name, num_train_steps=updates, **WSD | keys))

    return run


def rates(run):
    return [line["learning_rate"] / 3e-3 for line in logged(run)]


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("linear", [0.5, 1, 0.75, 0.5, 0.25, 0]),
        ("Cosine", [0.5, 1, 0.8536, 0.5, 0.1464, 0]),
        ("WSD", [0.5, 1, 1, 0.6667, 0.3333, 0]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_the_logged_rates(train, tmp_path, decay, expected):
    train("run", 6, decay=decay, decay_share=0.5)
    assert rates(tmp_path / "run") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("decay", ["wsd", "constant"])
def test_a_lengthened_run_is_the_long_run(train, tmp_path, decay):
    run, whole = tmp_path / "run", tmp_path / "whole"
    train("whole", 30, decay=decay, val_datasets=[])
    train("run", 20, decay=decay, val_datasets=[], keep_checkpoints=1)
    assert list(map(step_of, checkpoints_of(run))) == ([16, 20] if decay == "wsd" else [20])
    short = (run / "checkpoints/step_20/model.safetensors").read_bytes()
    printed = train("run", 30, decay=decay, val_datasets=[], keep_checkpoints=1)
    assert largest_difference(final_weights(run), final_weights(whole)) == 0
    assert log_without_timing(run) == log_without_timing(whole)
    if decay == "wsd":
        assert "from before its decay" in printed and "step_20.decayed" in printed
        assert (run / "checkpoints/step_20.decayed/model.safetensors").read_bytes() == short
        assert list(map(step_of, checkpoints_of(run))) == [24, 30]


def test_a_branch_is_the_run_that_would_have_decayed_there(train, tmp_path):
    train("trunk", 20, keep_checkpoints=-1)
    before = {
        path: path.read_bytes() for path in (tmp_path / "trunk").rglob("*.*") if path.is_file()
    }
    train("short", 12, decay_share=0.25)
    start, branch = str(tmp_path / "trunk/checkpoints/step_9"), tmp_path / "branch"
    assert "Branching from" in train("branch", 12, branch_from=start, save_steps=1)
    assert rates(branch) == pytest.approx([2 / 3, 1 / 3, 0], abs=1e-4)
    assert largest_difference(final_weights(branch), final_weights(tmp_path / "short")) == 0
    assert all(path.read_bytes() == content for path, content in before.items())

    shutil.rmtree(branch / "checkpoints/step_12")
    assert "Resuming" in train("branch", 12, branch_from=start)
    assert largest_difference(final_weights(branch), final_weights(tmp_path / "short")) == 0
    train("branch", 20, branch_from=start)
    assert rates(branch) == pytest.approx([n / 11 for n in range(10, -1, -1)], abs=1e-4)


def test_a_wrong_branch_is_refused_before_anything_is_written(
    train, refused, make_config, tmp_path
):
    train("trunk", 20, keep_checkpoints=-1)
    step = (tmp_path / "trunk/checkpoints/step_{}").as_posix().format
    for keys, words in [
        ({"branch_from": step(18)}, "not saved at the full rate"),
        ({"branch_from": step(7)}, "no checkpoint"),
        ({"branch_from": str(tmp_path / "trunk")}, "Name one of a run's checkpoints"),
        ({"branch_from": step(9), "num_train_steps": 9}, "Set num_train_steps above"),
        ({"branch_from": step(9), "decay": "linear"}, "Set decay to wsd"),
        ({"branch_from": step(9), "mlm_prob": 0.3}, "mlm_prob was 0.15, is now 0.3"),
    ]:
        assert words in refused("pretrain", "--config", make_config(**WSD | keys))
        assert not (tmp_path / "run").exists()
