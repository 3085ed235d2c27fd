"""A job whose terminal, reader or launcher goes away."""

import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import BIN, PRETRAIN, ROOT, launcher, long
from tests.training.processes import all_gone, last_step, running, wait_until
from uniter.checkpoints.folder import checkpoints_of, damage, step_of

pytestmark = pytest.mark.slow

ENDLESS = {"num_train_steps": 10**6, "log_steps": 1, "n_workers": 1, "val_datasets": []}


def assert_saved_all(run):
    (saved,) = checkpoints_of(run)
    assert step_of(saved) == last_step(run) > 0 and damage(saved) is None


def test_a_dropped_terminal_ends_in_a_checkpoint(make_config, tmp_path):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", sys.executable, PRETRAIN, "--config"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen([*command, make_config(**ENDLESS)], **streams) as process:
        os.close(theirs)
        while last_step(tmp_path / "run") < 3:
            os.read(ours, 4096)
        os.close(ours)
        assert process.wait(60) == 0
    assert_saved_all(tmp_path / "run")


def test_under_nohup_a_hang_up_changes_nothing(make_config, tmp_path):
    config = make_config(**ENDLESS | {"num_train_steps": 60})
    command = ["nohup", sys.executable, PRETRAIN, "--config", config]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        wait_until(lambda: last_step(tmp_path / "run") > 0)
        process.send_signal(signal.SIGHUP)
        assert "Finished" in process.communicate()[0]


@pytest.mark.parametrize(
    ("kind", "number"),
    [
        ("horovodrun", signal.SIGTERM),
        long("horovodrun", signal.SIGHUP),
        ("torchrun", signal.SIGHUP),
    ],
)
def test_a_signal_to_the_launcher_ends_in_a_checkpoint(
    horovod, make_config, tmp_path, kind, number
):
    """`docker stop` and a dropped connection reach the launcher, and not its ranks."""
    with running(kind, 2, make_config(**ENDLESS)) as process:
        wait_until(lambda: last_step(tmp_path / "run") > 3)
        family = process.children(recursive=True)
        process.send_signal(number)
        process.communicate(timeout=60)
        wait_until(lambda: all_gone(family))
    assert_saved_all(tmp_path / "run")


@pytest.mark.parametrize("kind", ["python", long("horovodrun")])
def test_the_work_goes_on_when_nobody_reads(horovod, make_config, tmp_path, kind):
    """Long names make it print more than a pipe holds."""
    config = make_config(**ENDLESS | {"num_train_steps": 30})
    config.write_text(config.read_text().replace('"scenes"', f'"{"s" * 4000}"'))
    command = list(map(str, [*launcher(kind, 2), PRETRAIN, "--config", config, "--report_to=none"]))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(100) == 0 and b"Error" not in process.stderr.read()
    assert last_step(tmp_path / "run") == 30
    assert_saved_all(tmp_path / "run")


def test_a_table_needs_no_standard_output(trained, corpus, tmp_path):
    command = [BIN / "uniter", "eval-mlm", "--checkpoint", trained, "--txt_db", corpus / "val_db"]
    closed = ["sh", "-c", '"$@" >&-', "sh", *command, "--output_dir", tmp_path]
    assert subprocess.run(closed).returncode == 0 and (tmp_path / "report.html").exists()


def stand_ins(folder, **scripts):
    """The environment in which these shell scripts are commands."""
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return os.environ | {"PATH": os.pathsep.join([str(folder), str(BIN), os.environ["PATH"]])}


def test_slurms_sigterm_ends_in_a_checkpoint_and_no_requeue(make_config, tmp_path):
    scontrol = f'[ "$1" = show ] && echo localhost || touch {tmp_path}/requeued'
    # Slurm's pkill sees only its own job, and this one must leave other tests' ranks alone.
    pkill = f'exec /usr/bin/pkill -USR1 --oldest --full -- "-u -m uniter pretrain.*{tmp_path}"'
    env = stand_ins(tmp_path, srun='shift; exec "$@"', scontrol=scontrol, pkill=pkill)
    env |= {"SLURM_JOB_NODELIST": "", "SLURM_NNODES": "1", "SLURM_JOB_ID": "1"}
    command = ["bash", ROOT / "scripts/cluster/slurm.sbatch", make_config(**ENDLESS)]
    with psutil.Popen(command, env=env | {"RANKS_PER_NODE": "2"}, stdout=subprocess.DEVNULL) as job:
        wait_until(lambda: last_step(tmp_path / "run") > 3)
        job.terminate()
        assert job.wait(60) == 0
    assert_saved_all(tmp_path / "run")
    assert not (tmp_path / "requeued").exists()


def test_containers_on_several_hosts_get_infiniband_and_only_the_jobs_keys(tmp_path):
    (tmp_path / ".ssh").mkdir(), (tmp_path / "keys").mkdir()
    env = stand_ins(tmp_path, docker='echo "$@"') | {"HOME": str(tmp_path)}
    script = (ROOT / "scripts/cluster/several_hosts.sh").read_text()

    def started(devices, **variables):
        command = ["bash", "-c", script.replace("/dev/infiniband", devices), "script", "wait"]
        return subprocess.run(command, env=env | variables, capture_output=True, text=True)

    keys = str(tmp_path / "keys")
    assert "--device /dev --cap-add IPC_LOCK" in started("/dev", KEYS=keys).stdout
    printed = started("/absent", KEYS=keys).stdout
    assert f"{keys}:/root/.ssh:ro" in printed and "--device" not in printed
    for variables in ({}, {"KEYS": str(tmp_path / ".ssh")}):
        assert started("/dev", **variables).returncode == 2


def test_horovod_needs_no_host_name_that_resolves(horovod):
    """As in some containers. The ranks' data must take the interface that horovodrun chose."""
    apart = ["unshare", "--uts", "--net", "sh", "-c"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("namespaces need root")
    script = "import horovod.torch as hvd; hvd.init(); print(hvd.allgather_object(hvd.rank()))"
    command = [
        'hostname nameless; ip link set lo up; exec "$@"',
        "sh",
        *launcher("horovodrun", "2"),
    ]
    assert "[0, 1]" in subprocess.check_output([*apart, *command, "-c", script], text=True)
