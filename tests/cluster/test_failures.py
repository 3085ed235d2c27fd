"""Each of a node's everyday failures ends all ranks with one message that names the fix."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import PRETRAIN, launcher, read_json, writable_copy, write_json
from uniter.checkpoints.folder import checkpoints_of

pytestmark = pytest.mark.slow

FAULTS = str(Path(__file__).with_name("faults.py"))
# Root reads and writes anything, unless it gives up the right to.
AS_A_USER = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"] * (os.geteuid() == 0)


def run_job(kind, config, before=(), **variables):
    """The status, and what the ranks printed on stderr, without their launcher's own words."""
    command = [*before, *launcher(kind, 2)]
    command += ["--tee", "2", "--log-dir", config.with_suffix(".logs")] * (kind == "torchrun")
    done = subprocess.run(
        list(map(str, [*command, PRETRAIN, "--config", config])),
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables,
    )
    prefix = {"python": "", "horovodrun": r"\[\d\]<stderr>:", "torchrun": r"\[default\d\]:"}[kind]
    return done.returncode, re.findall(f"^{prefix}(.*)", done.stderr, re.M)


def failure_of(*args, **kwargs):
    status, lines = run_job(*args, **kwargs)
    messages = [line for line in lines if line.startswith("error: ")]
    assert status != 0 and len(messages) == 1, lines
    assert not any("Traceback" in line for line in lines), lines
    return messages[0]


@pytest.mark.parametrize(
    ("fault", "kind", "expected"),
    [
        ("worker", "python", "A loader worker has died.*Lower n_workers"),
        ("worker", "horovodrun", "A loader worker has died.*Lower n_workers"),
        ("memory", "python", "too little memory.*activation_checkpointing"),
        ("memory", "torchrun", "Rank 1: There is too little memory.*activation_checkpointing"),
    ],
)
def test_a_failure_on_one_rank(horovod, make_config, tmp_path, fault, kind, expected):
    config = make_config(plugins=FAULTS, n_workers=1, save_steps=1)
    assert re.search(expected, failure_of(kind, config, FAULT=fault))
    newest = checkpoints_of(tmp_path / "run")[-1].name
    assert newest == "step_2" if fault == "memory" else newest != "step_30"


@pytest.mark.parametrize(("kind", "size"), [("torchrun", "48k"), ("python", "4k")])
def test_full_shared_memory(make_config, kind, size):
    """The smaller size has no room even for the loader's locks."""
    script = f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"'
    small = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make mount namespaces")
    message = failure_of(kind, make_config(n_workers=1, train_batch_size=4000), small)
    assert "/dev/shm" in message and "--shm-size" in message


def test_a_read_only_run_folder(make_config, tmp_path):
    (tmp_path / "run").mkdir(0o555)
    assert "run is read-only. Make it writable" in failure_of("torchrun", make_config(), AS_A_USER)


def test_an_unreadable_database(make_config, corpus, tmp_path):
    copy, values = writable_copy(corpus, tmp_path / "copy"), read_json(make_config())
    values["train_datasets"][0] |= {"db": str(copy / "train_db"), "img": str(copy / "img_db")}
    config = write_json(tmp_path / "run.json", values)
    for kind, name in (
        ("torchrun", "train_db/data.mdb"),
        ("python", "train_db"),
        ("python", "train_db/id2len.json"),
        ("python", "img_db/feat_th0.2_max100_min10"),
    ):
        (copy / name).chmod(0)
        message = failure_of(kind, config, AS_A_USER)
        assert f"{name} may not be read" in message and "chmod" in message
        (copy / name).chmod(0o755)


@pytest.mark.long
def test_the_timeouts_against_a_slow_rank_0(horovod, make_config):
    settings = {"FAULT": "slow save", "UNITER_TIMEOUT_SECONDS": "6"}
    config = make_config(plugins=FAULTS, num_train_steps=2)
    status, lines = run_job("torchrun", config, **settings)  # out of contact, each rank says so
    assert status != 0 and "raise UNITER_TIMEOUT_SECONDS" in lines[-1]
    assert not any("Traceback" in line for line in lines)
    config = make_config("other", plugins=FAULTS, num_train_steps=2)
    assert run_job("horovodrun", config, **settings)[0] == 0
