from pathlib import Path

import torch

from tests.support import PRETRAIN, final_weights, largest_difference, launch, logged

EACH_RANK = Path(__file__).with_name("each_rank.py")


def weights_of_ranks(config, label="final"):
    return [torch.load(config.with_name(f"{config.stem}.{label}.{rank}.pt")) for rank in (0, 1)]


def test_two_horovod_ranks_learn_and_end_with_the_same_weights(horovod, make_config, tmp_path):
    config = make_config(num_train_steps=40)
    done = launch("horovodrun", 2, EACH_RANK, config)
    first, second = weights_of_ranks(config)
    assert largest_difference(first, second) == 0
    assert largest_difference(first, final_weights(tmp_path / "run")) == 0
    lines = logged(tmp_path / "run")
    assert [line["step"] for line in lines] == list(range(5, 41, 5))
    assert lines[-1]["loss"] < 0.75 * lines[0]["loss"]
    assert "2 ranks under Horovod" in done.stdout and "[1]<stdout>" not in done.stdout


def test_a_mistake_is_reported_once_under_a_launcher(horovod, make_config):
    done = launch("horovodrun", 2, PRETRAIN, "--config", make_config(sead=1), check=False)
    assert done.returncode != 0
    assert done.stderr.count("Did you mean 'seed'") == 1
    assert ">:Traceback" not in done.stderr and "Exit code: 2" in done.stderr
