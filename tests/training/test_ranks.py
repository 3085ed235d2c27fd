import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.support import BIN, PRETRAIN, final_weights, largest_difference, launch, logged, long
from tests.training.processes import (
    all_gone,
    last_step,
    log_without_timing,
    rank_process,
    running,
    wait_until,
)

pytestmark = pytest.mark.slow

EACH_RANK = Path(__file__).with_name("each_rank.py")


def weights_of_ranks(config, label="final"):
    return [torch.load(config.with_name(f"{config.stem}.{label}.{rank}.pt")) for rank in (0, 1)]


@pytest.mark.long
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


@pytest.mark.parametrize("kind", ["horovodrun", long("torchrun")])
def test_two_ranks_equal_two_accumulation_steps(horovod, make_mixed, unbroken, tmp_path, kind):
    launch(kind, 2, PRETRAIN, "--config", make_mixed(gradient_accumulation_steps=1, n_workers=1))
    assert largest_difference(final_weights(tmp_path / "run"), final_weights(unbroken)) < 1e-5
    for found, expected in zip(*map(log_without_timing, (tmp_path / "run", unbroken)), strict=True):
        assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.long
def test_a_run_moves_between_engines_on_a_signal_to_one_rank(horovod, cli, make_mixed, tmp_path):
    options, run = {"num_train_steps": 50, "log_steps": 1}, tmp_path / "run"
    cli("pretrain", "--config", make_mixed("whole", **options))
    config = make_mixed(**options)
    for kind, number in (("horovodrun", signal.SIGUSR1), ("torchrun", signal.SIGTERM)):
        reached = last_step(run)
        with running(kind, 2, config, "--gradient_accumulation_steps", 1) as process:
            wait_until(lambda: last_step(run) > reached + 8)  # noqa: B023
            rank_process(process, 1).send_signal(number)
            assert "Stopped by a signal" in process.communicate(timeout=60)[0]
            assert process.returncode == 0
    cli("pretrain", "--config", config)
    assert largest_difference(final_weights(run), final_weights(tmp_path / "whole")) < 1e-5


@pytest.mark.long
def test_killing_a_horovod_rank_loses_nothing_and_leaves_no_process(
    horovod, cli, make_mixed, tmp_path
):
    kills, run = int(os.environ.get("HOROVOD_KILLS", 1)), tmp_path / "run"
    options = {"num_train_steps": 20 + 10 * kills, "log_steps": 1, "save_steps": 3}
    cli("pretrain", "--config", make_mixed("whole", **options))
    config, generator = (
        make_mixed(gradient_accumulation_steps=1, n_workers=1, **options),
        random.Random(0),
    )
    for kill in range(kills):
        reached = last_step(run)
        with running("horovodrun", 2, config) as process:
            wait_until(lambda: last_step(run) > reached + 1)  # noqa: B023
            family, victim = process.children(recursive=True), rank_process(process, 1 - kill % 2)
            if kill % 3 == 0:
                wait_until(lambda: any(run.glob("checkpoints/.step_*.partial")))
            else:
                time.sleep(generator.random() * 0.1)
            victim.kill()
            process.communicate(timeout=60)
            assert process.returncode != 0
            wait_until(lambda: all_gone(family), 10)  # noqa: B023
    launch("horovodrun", 2, PRETRAIN, "--config", config)
    assert largest_difference(final_weights(run), final_weights(tmp_path / "whole")) == 0
    assert [line["step"] for line in logged(run)] == list(range(1, options["num_train_steps"] + 1))


def test_an_overflow_on_one_rank_is_skipped_by_both(horovod, make_config, tmp_path):
    config = make_config(precision="fp16", fp16_allreduce=True, num_train_steps=20, log_steps=1)
    launch("horovodrun", 2, EACH_RANK, config, env={"OVERFLOW_AT": "12"})
    before, after, final = (
        weights_of_ranks(config, label) for label in ("before", "after", "final")
    )
    assert [largest_difference(*pair) for pair in zip(before, after)] == [0, 0]
    assert largest_difference(*final) == 0 < largest_difference(final[0], after[0])
    previous, line = logged(tmp_path / "run")[10:12]
    assert (line["skipped"], line["loss_scale"]) == (
        previous["skipped"] + 1,
        previous["loss_scale"] / 2,
    )


def test_we_never_train_separate_copies(refused, make_config, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("HOROVOD_SIZE", "2")
        patch.setitem(sys.modules, "horovod.torch", None)
        assert "install_horovod.sh" in refused("pretrain", "--config", make_config())
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert "torchrun" in refused("pretrain", "--config", make_config())
    assert not (tmp_path / "run").exists()


@pytest.fixture
def two_hosts():
    """Network namespaces joined by a veth pair, at 10.213.0.1 and 10.213.0.2."""
    names = [f"uniter{os.getpid()}{side}" for side in "ab"]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add eth7 netns {names[0]} type veth peer name eth7 netns {names[1]}")
    for number, name in enumerate(names, 1):
        commands += [f"-n {name} addr add 10.213.0.{number}/24 dev eth7"]
        commands += [f"-n {name} link set {link} up" for link in ("eth7", "lo")]
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    try:
        for command in commands:
            if subprocess.run(["ip", *command.split()], capture_output=True).returncode:
                pytest.skip("this user may not make network namespaces")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_hosts_give_the_weights_of_two_local_ranks(two_hosts, make_mixed, unbroken, tmp_path):
    config = make_mixed(gradient_accumulation_steps=1)
    meeting = ["--nnodes", "2", "--master-addr", "10.213.0.1", "--master-port", "29500"]
    hosts = [
        subprocess.Popen(
            [
                "ip",
                "netns",
                "exec",
                name,
                BIN / "torchrun",
                *meeting,
                "--node-rank",
                str(rank),
                PRETRAIN,
                "--config",
                config,
            ],
            env=os.environ | {"NCCL_SOCKET_IFNAME": "^lo", "CUDA_VISIBLE_DEVICES": ""},
        )
        for rank, name in enumerate(two_hosts)
    ]
    try:
        assert [host.wait(120) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.terminate()
    assert largest_difference(final_weights(tmp_path / "run"), final_weights(unbroken)) == 0
