"""What differs between nodes: interfaces, file systems, start methods and Horovod's build."""

import errno
import fcntl
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.generation.test_bert_shards import write_shards
from tests.support import BIN, ROOT, final_weights, largest_difference, long, write_captions
from uniter.distributed import network
from uniter_data import InputError, TxtTokLmdb
from uniter_data.storage import locks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("ib", "ib0"),
        ("ib1,eth", "ib1"),
        ("=eth1", None),
        ("=eth10", "eth10"),
        ("^docker,eth", "ib0"),
        ("^=docker0,lo", "eth10"),
        ("lo", "lo"),
    ],
)
def test_gloo_follows_nccls_interface(monkeypatch, setting, expected):
    names = ["lo", "docker0", "eth10", "ib0", "ib1"]
    monkeypatch.setattr(network, "addresses", lambda: dict.fromkeys(names, ("x",)))
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": setting})
    network.follow_nccl_interface()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
    os.environ["GLOO_SOCKET_IFNAME"] = "own"
    network.follow_nccl_interface()
    assert network.gloo_interface() == ("own", "GLOO_SOCKET_IFNAME")


def test_doctor_shows_the_interface(cli, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    printed = cli("doctor")
    assert "lo (127.0.0.1" in printed and "from NCCL_SOCKET_IFNAME" in printed
    assert "For several hosts, set" in printed


@pytest.fixture
def no_locks(monkeypatch):
    """As Lustre answers when it is mounted with noflock."""

    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.5)


def test_runs_and_databases_need_no_locks(no_locks, cli, refused, make_config, tmp_path):
    assert len(TxtTokLmdb(write_captions(tmp_path / "db", [([7], "a")]))) == 1
    cli("pretrain", "--config", make_config(num_train_steps=2))
    config = make_config(num_train_steps=4)
    held = locks.lock(tmp_path / "run/.lock", "busy")
    assert "Another live run" in refused("pretrain", "--config", config)
    with pytest.raises(InputError, match="busy"):
        locks.lock(tmp_path / "run/.lock", "busy")
    of_another_host = (tmp_path / "run/.lock").read_text().replace(socket.gethostname(), "other")
    held.release()
    for steps, left_by_a_kill in ((4, of_another_host), (6, "the last beat of an earlier release")):
        (tmp_path / "run/.lock").write_text(left_by_a_kill)
        assert "Resuming" in cli("pretrain", "--config", make_config(num_train_steps=steps))


@pytest.mark.parametrize("flag", ["-al", "-as"])
def test_a_database_opens_by_two_paths(tmp_path, flag):
    first = TxtTokLmdb(write_captions(tmp_path / "db", [([7], "a")]))
    subprocess.run(["cp", flag, tmp_path / "db", tmp_path / "copy"], check=True)
    second = TxtTokLmdb(tmp_path / "copy")
    assert first.tokens(0) == second.tokens(0) == [7]
    if flag == "-al":  # replacing one of the two leaves the other whole
        shutil.rmtree(tmp_path / "db")
        assert TxtTokLmdb(write_captions(tmp_path / "db", [([8], "a")])).tokens(0) == [8]
        assert second.tokens(0) == [7]


@pytest.mark.parametrize("method", ["forkserver", long("spawn")])
def test_plugins_and_datasets_reach_workers_that_are_not_forked(
    cli, make_config, corpus, tmp_path, method
):
    scenes = {"db": str(corpus / "val_db"), "img": str(corpus / "img_db")}
    datasets = [
        scenes | {"tasks": ["word_order", "itm", "mrc", "caption"], "mix_ratio": [4, 1, 1, 1]},
        scenes | {"db": str(corpus / "val_regions.json"), "tasks": "region_caption"},
        {"db": str(write_shards(tmp_path / "shards")), "tasks": "bert"},
    ]
    options = {"train_datasets": datasets, "val_datasets": [], "num_train_steps": 20}
    options["plugins"] = str(ROOT / "examples/word_order_task.py")
    cli("pretrain", "--config", make_config("alone", **options))
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        cli("pretrain", "--config", make_config(n_workers=1, **options))
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert largest_difference(*(final_weights(tmp_path / run) for run in ("run", "alone"))) == 0


def test_a_gpu_job_says_that_its_horovod_lacks_nccl(horovod):
    script = "import torch, horovod.torch as hvd\nfrom uniter.distributed.launch import connect\n"
    script += "torch.cuda.is_available, hvd.nccl_built = lambda: True, lambda: 0\nconnect()"
    command = [BIN / "horovodrun", "--gloo", "-np", "1"]
    done = subprocess.run([*command, sys.executable, "-c", script], capture_output=True, text=True)
    assert "has no NCCL" in done.stderr


def test_the_install_script_installs_the_build_that_is_asked_for(tmp_path):
    """Wheels that only tell their kind stand in for the builds, which take minutes each."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "torch-9.dist-info").mkdir()
    (packages / "torch-9.dist-info/METADATA").write_text("Name: torch\nVersion: 9\n")
    target = f"torch9-{sys.implementation.cache_tag}-{sysconfig.get_platform()}"

    def install(kind, has_nccl):
        folder = tmp_path / f"horovod-0.28.1-r2-{target}-{kind or 'cpu'}"
        folder.mkdir(exist_ok=True)
        about = "horovod-0.28.1.dist-info"
        files = {
            "horovod/torch.py": f"gloo_built, nccl_built = lambda: 1, lambda: {has_nccl}",
            f"{about}/METADATA": "Metadata-Version: 2.1\nName: horovod\nVersion: 0.28.1",
            f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true",
            f"{about}/RECORD": "",
        }
        with zipfile.ZipFile(folder / "horovod-0.28.1-py3-none-any.whl", "w") as wheel:
            for name, content in files.items():
                wheel.writestr(name, content)
        env = {"PYTHON": str(tmp_path / "venv/bin/python"), "UNITER_CACHE": str(tmp_path)}
        env |= {"HOROVOD_GPU_OPERATIONS": kind, "PYTHONPATH": ""}
        status = subprocess.run(
            ROOT / "scripts/install_horovod.sh", env=os.environ | env
        ).returncode
        return status, (packages / "horovod/torch.py").read_text().endswith("True")

    assert install("", False) == (0, False)
    assert install("NCCL", False) == (1, False)
    assert install("NCCL", True) == (0, True)
    assert install("", False) == (0, True)
