"""Jobs whose ranks come and go. Each must end with the model of an unbroken run on one rank."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from tests.support import BIN, PRETRAIN, ROOT, final_weights, largest_difference, logged
from tests.training.processes import running, wait_until

pytestmark = pytest.mark.slow

PACED = str(Path(__file__).with_name("paced.py"))
OUTLIVE = Path(__file__).with_name("outlive.py")


class Job(ExitStack):
    """Launchers of a paced run, which are killed on leaving."""

    def __init__(self, run):
        super().__init__()
        self.run, self.launchers = run, []
        run.with_suffix(".slow").touch()
        run.with_suffix(".ranks").touch()

    def start(self, *command, **variables):
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": f"{BIN}:{os.environ['PATH']}"}
        process = psutil.Popen(list(map(str, command)), env=env | variables)
        self.callback(self.kill_family, process)
        self.launchers.append(process)
        return process

    def kill_family(self, process):
        with suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()

    def notes(self):
        lines = self.run.with_suffix(".ranks").read_text().split("\n")[:-1]
        return [tuple(map(int, line.split())) for line in lines]

    def training_on(self, size):
        """Waits until `size` live ranks have done four more updates, and gives their ids."""
        first = len(self.notes())

        def ranks():
            assert any(launcher.poll() is None for launcher in self.launchers), "the job has ended"
            last = self.notes()[first:][-4 * size :]
            pids = {(rank, pid) for pid, rank, of, _ in last if of == size}
            is_steady = len(last) == 4 * size and all(note[2] == size for note in last)
            return [pid for _, pid in sorted(pids)] if is_steady and len(pids) == size else []

        wait_until(ranks, 150)
        return ranks()

    def finish(self, launchers, expected):
        self.run.with_suffix(".slow").unlink()
        assert [launcher.wait(120) for launcher in launchers] == [0] * len(launchers)
        assert largest_difference(final_weights(self.run), final_weights(expected)) < 1e-4
        assert [line["step"] for line in logged(self.run)] == list(range(1, 121))
        steps = [step for _, rank, _, step in self.notes() if rank == 0]
        # An update is done again only back to the newest checkpoint that was whole.
        assert max(before - after for before, after in pairwise(steps)) < 2 * 3


@pytest.mark.long
def test_three_ranks_then_two_then_one(horovod, cli, make_shared, one_rank, tmp_path):
    config = make_shared(plugins=PACED, gradient_accumulation_steps=7)
    with Job(tmp_path / "run") as job:
        for kind, size, share in (("horovodrun", 3, "1 or 2"), ("torchrun", 2, "2")):
            with running(kind, size, config) as process:
                job.launchers.append(process)
                os.kill(job.training_on(size)[-1], signal.SIGUSR1)
                printed = process.communicate(timeout=60)[0]
            assert f"an update has 4 batches, {share} for each rank" in printed
        job.finish([job.start(sys.executable, PRETRAIN, "--config", make_shared())], one_rank)


def test_a_run_adopts_the_key_and_too_many_ranks_are_refused(cli, refused, make_config):
    cli("pretrain", "--config", make_config(gradient_accumulation_steps=3, num_train_steps=2))
    command = ["pretrain", "--config", make_config(num_train_steps=4)]
    assert "batches_per_update 3 keeps it" in refused(*command)
    assert "Resuming" in cli(*command, "--batches_per_update", 3)
    with running("torchrun", 2, make_config("other", batches_per_update=1)) as process:
        assert process.communicate(timeout=90)[0].count("too few for 2 ranks") == 1


def with_loopback_only():
    """Elastic Horovod listens on, and probes, the machine's interfaces. This hides them."""
    command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    is_allowed = subprocess.run([*command, "true"], capture_output=True).returncode == 0
    return command if is_allowed else []


@pytest.mark.long
def test_elastic_horovodrun(horovod, make_shared, one_rank, tmp_path):
    """Horovod bans hosts by name, so each rank has another name for this one."""
    hosts = tmp_path / "hosts"
    hosts.write_text("localhost:1\n127.0.0.1:1\n")
    script = ROOT / "scripts/cluster/elastic_horovod.sh"
    settings = {"COOLDOWN": "1 2", "NCCL_SOCKET_IFNAME": "lo"}
    with Job(tmp_path / "run") as job:
        config = make_shared(plugins=PACED, n_workers=1)
        launcher = job.start(*with_loopback_only(), script, hosts, "1:3", config, **settings)
        ranks = job.training_on(2)
        for victim, size in ((1, 2), (0, 2), (1, 3)):
            if size > len(ranks):
                hosts.write_text("localhost:1\n127.0.0.1:1\n127.1:1\n")
                ranks = job.training_on(size)
            os.kill(killed := ranks[victim], signal.SIGKILL)
            survivors, ranks = set(ranks) - {killed}, job.training_on(size)
            assert survivors < set(ranks) and killed not in ranks
        job.finish([launcher], one_rank)


def test_ranks_that_wait_for_a_survivor_hear_of_the_loss_too(horovod, tmp_path):
    """Of four ranks, one has no business with the dead one. It must not sit out the timeout."""
    hosts = tmp_path / "hosts"
    hosts.write_text("localhost:1\n127.0.0.1:1\n127.1:1\n127.0.1:1\n")
    command = [*with_loopback_only(), BIN / "horovodrun", "--gloo", "-np", 4, "--min-np", 3]
    command += ["--host-discovery-script", f"cat {hosts}", "--network-interface", "lo"]
    command += ["--output-filename", tmp_path, sys.executable, OUTLIVE]
    with Job(tmp_path / "run") as job:
        assert job.start(*command, UNITER_TIMEOUT_SECONDS="3600").wait(120) == 0
    printed = "".join(path.read_text() for path in tmp_path.glob("rank.*/stdout"))
    assert printed.count("met again: [0, 1, 2]") == 3


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.long
def test_elastic_torchrun(make_shared, one_rank, tmp_path):
    command = ROOT / "scripts/cluster/elastic_torchrun.sh", f"127.0.0.1:{free_port()}", "1:3"
    command += (make_shared(plugins=PACED),)
    settings = {"RANKS_PER_NODE": "1", "PET_LOCAL_ADDR": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo"}
    quick = "last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=4"

    with Job(tmp_path / "run") as job:

        def node(is_host):
            return job.start(*command, **settings, PET_RDZV_CONF=f"is_host={is_host},{quick}")

        nodes = [node(1), node(0)]
        for victim in (1, 0):
            os.kill(job.training_on(2)[victim], signal.SIGKILL)
        job.training_on(2)
        nodes.append(node(0))
        job.training_on(3)
        job.kill_family(nodes.pop(1))
        job.training_on(2)
        job.finish(nodes, one_rank)


def test_one_node_restarts_its_ranks_without_further_settings(make_shared, one_rank, tmp_path):
    command = [BIN / "torchrun", "--standalone", "--nproc-per-node", 2, "--max-restarts", 1]
    with Job(tmp_path / "run") as job:
        launcher = job.start(*command, PRETRAIN, "--config", make_shared(plugins=PACED))
        os.kill(job.training_on(2)[1], signal.SIGKILL)
        job.finish([launcher], one_rank)
