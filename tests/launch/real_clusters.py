"""The launch scripts under a real Slurm, sshd, mpirun and torchrun. Run tests/launch/real_clusters.sh."""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from jaxtrain.checkpoints.folders import list_checkpoints, step_of
from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from jaxtrain.monitoring.timeline import read_starts
from tests.launch import jobs
from tests.training import SMALL, column

pytestmark = pytest.mark.timeout(1500)
STEPS = 30
SETTINGS = [*SMALL, "data.train=synthetic", f"train.steps={STEPS}", "checkpoint.every=10", "--platform", "cpu"]
ELASTIC = ["--mesh", "auto", "checkpoint.every=3"]
# Open MPI leaves loopback out unless it is asked to use it.
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "if_base_retain_loopback", "1"]
MPIRUN += ["--mca", "oob_tcp_if_include", "lo"]
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=testbed(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=20
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MpiDefault=none
KillWait=60
SlurmdTimeout=20
ReturnToService=2
SchedulerParameters=sched_interval=3
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[1-4] NodeHostname=testbed NodeAddr=127.0.0.1 Port=[17001-17004] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@pytest.fixture(scope="module", autouse=True)
def only_loopback():
    assert os.environ.get("JAXTRAIN_OWN_NAMESPACES") and list(psutil.net_if_addrs()) == ["lo"], __doc__


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return column(train(load_config(*SETTINGS[:-2]), tmp_path_factory.mktemp("unbroken"), quiet=True).out, "loss")


@pytest.fixture
def out(tmp_path):
    return tmp_path / 'it\'s a "run" $HOME'


def output_of(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout.strip()


@contextlib.contextmanager
def daemon(*command):
    with subprocess.Popen([shutil.which(command[0]), *map(str, command[1:])], stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


class Machines:
    """Four daemons, each of which stands for a machine."""

    def __init__(self, stack, command):
        self._stack, self._command, self._daemons = stack, command, {}
        for number in range(4):
            self.boot(number)

    def boot(self, number):
        self._daemons[number] = self._stack.enter_context(daemon(*self._command(number)))

    def cut_power(self, number):
        """Kills the daemon, and the rank with that number and what runs it. The namespace holds only this test's."""
        doomed = [psutil.Process(self._daemons[number].pid)]
        for worker in workers():
            env = worker.environ()
            if str(number) == env.get("JAXTRAIN_RANK", env.get("SLURM_PROCID")):
                doomed += [*doomed[0].children(recursive=True), worker.parent(), worker]
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture(scope="module")
def slurm():
    """Four nodes of two cores."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(SLURM_CONFIG.format(folder=folder))
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(64))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        stack.enter_context(daemon("munged", "--foreground", f"--socket={folder}/munge.socket", *files))
        assert jobs.wait_until((folder / "munge.socket").exists, 30)
        stack.enter_context(daemon("slurmctld", "-D"))
        nodes = Machines(stack, lambda number: ("slurmd", "-D", "-N", f"node{number + 1}"))
        assert jobs.wait_until(lambda: output_of("sinfo", "--noheader", "--format=%D %t") == "4 idle", 60)
        yield nodes


def submit(folder, out, faults, *options, settings=()):
    env = ",".join(f"{name}={value}" for name, value in jobs.with_faults(folder, faults).items())
    options = [
        "--parsable",
        "--nodes=2",
        f"--chdir={folder}",
        f"--output={folder}/log",
        f"--export=ALL,PYTHONPATH={jobs.ROOT},{env}",
        *options,
    ]
    arguments = [*SETTINGS, *settings, "cluster.heartbeat_timeout_s=10", "--out", out]
    return output_of("sbatch", *options, jobs.LAUNCH / "slurm.sh", *arguments)


def wait_for(job, folder, state):
    """The job's log, once it has ended in that state."""
    ends = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
    query = ["squeue", "--noheader", "--states=all", f"--job={job}", "--format=%T"]
    jobs.wait_until(lambda: output_of("sleep", "1") or output_of(*query) in ends, 1200)
    log = (folder / "log").read_text()
    print(log)
    assert output_of(*query) == state
    assert jobs.wait_until(no_worker_is_left, 20)
    return log


def workers():
    return [each for each in psutil.process_iter(["cmdline"]) if "tests.launch.faulty" in (each.info["cmdline"] or [])]


def no_worker_is_left():
    return not workers()


def assert_is_unbroken(out, unbroken, steps=STEPS):
    assert column(out, "step") == list(range(1, steps + 1))
    assert column(out, "loss") == pytest.approx(unbroken[:steps], abs=1e-5)


def has_trained(out):
    return (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").stat().st_size > 0


def test_slurm_saves_before_the_time_limit_and_requeues(slurm, tmp_path, out, unbroken):
    job = submit(tmp_path, out, ["0 slow"], "--time=2", "--signal=B:USR1@30")
    log = wait_for(job, tmp_path, "COMPLETED")
    assert "Restarts=1" in output_of("scontrol", "show", "job", job) and "\x1b" not in log
    assert (
        "found from Slurm; the coordinator is 127.0.0.1:" in log and "by SIGUSR1" in log and "Resuming from step" in log
    )
    assert_is_unbroken(out, unbroken)


def test_slurm_restarts_after_a_kill_and_a_freeze_with_two_tasks_a_node(slurm, tmp_path, out, unbroken):
    job = submit(tmp_path, out, ["3 SIGKILL step 15", "1 SIGSTOP step 15"], "--ntasks-per-node=2")
    log = wait_for(job, tmp_path, "COMPLETED")
    assert "4 processes, found from Slurm" in log and log.count(" of 3, from the last checkpoint") == 2
    assert_is_unbroken(out, unbroken)


def test_slurm_saves_when_cancelled(slurm, tmp_path, out, unbroken):
    job = submit(tmp_path, out, ["0 slow"])
    assert jobs.wait_until(lambda: has_trained(out))
    output_of("scancel", job)
    wait_for(job, tmp_path, "CANCELLED")
    assert_is_unbroken(out, unbroken, step_of(list_checkpoints(out)[0]))


def test_slurm_requeues_a_job_that_is_preempted_with_a_grace_time(slurm, tmp_path, out, unbroken):
    job = submit(tmp_path, out, ["0 slow"])
    assert jobs.wait_until(lambda: has_trained(out))
    output_of("srun", "--partition=urgent", "--nodes=4", "--exclusive", "true")
    assert "the job is preempted: requeueing" in wait_for(job, tmp_path, "COMPLETED")
    assert_is_unbroken(out, unbroken)


def lose_a_machine_and_get_it_back(machines, number, out):
    def has_saved_with(processes):
        starts = read_starts(out, pytest.fail)
        saved = max(map(step_of, list_checkpoints(out)), default=0)
        return starts and starts[-1].processes == processes and saved > starts[-1].from_step

    assert jobs.wait_until(lambda: has_saved_with(4))
    machines.cut_power(number)
    assert jobs.wait_until(lambda: has_saved_with(3))
    machines.boot(number)


def assert_went_from_4_to_3_and_back(out, unbroken, log):
    assert [start.processes for start in read_starts(out, pytest.fail)] == [4, 3, 4]
    assert log.count("The planner chose") == 3
    assert_is_unbroken(out, unbroken)
    print("The losses differ by", max(abs(a - b) for a, b in zip(column(out, "loss"), unbroken, strict=True)))


def test_slurm_goes_on_without_a_node_and_takes_it_back(slurm, tmp_path, out, unbroken):
    job = submit(tmp_path, out, ["0 slow 1", "0 slow 3"], "--nodes=3-4", settings=ELASTIC)
    lose_a_machine_and_get_it_back(slurm, 3, out)
    assert_went_from_4_to_3_and_back(out, unbroken, wait_for(job, tmp_path, "COMPLETED"))


def test_slurm_shells_wait_for_no_peers(slurm):
    count = [sys.executable, "-c", "from jaxtrain.job.launchers import *; print('count', find_process().count)"]
    assert output_of("salloc", "--quiet", "--nodes=2", *count) == "count 1"
    shell = ["srun", "--nodes=2", "--pty", "bash", "-c", f"{shlex.join(count)}; srun --overlap {shlex.join(count)}"]
    shown = output_of("script", "--quiet", "--command", shlex.join(shell), "/dev/null")
    assert (shown.count("count 1"), shown.count("count 2")) == (1, 2), shown


def configure_ssh(folder, listen_address, routes):
    """Writes keys, `sshd_config` and `ssh_config`. Returns the variable that makes a launcher use them."""
    for key in ("host", "user"):
        output_of("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    server = {
        "ListenAddress": listen_address,
        "HostKey": folder / "host",
        "AuthorizedKeysFile": folder / "user.pub",
        "PasswordAuthentication": "no",
        "StrictModes": "no",
        "PidFile": "none",
    }
    client = {
        "HostKeyAlias": "testbed",
        "IdentityFile": folder / "user",
        "IdentitiesOnly": "yes",
        "UserKnownHostsFile": folder / "known",
    }
    for name, options in (("sshd_config", server), ("ssh_config", client | routes)):
        (folder / name).write_text("".join(f"{key} {value}\n" for key, value in options.items()))
    (folder / "known").write_text(f"testbed {(folder / 'host.pub').read_text()}")
    return {"JAXTRAIN_SSH": f"ssh -F {folder / 'ssh_config'}"}


@pytest.fixture
def ssh(tmp_path):
    """Gives the variable that leads to the hosts, host0 to host3, and their daemons."""
    routes = {f"Host host{number}\nHostName 127.0.0.1\nPort": 2220 + number for number in range(4)}
    env = configure_ssh(tmp_path, "127.0.0.1", routes)
    with contextlib.ExitStack() as stack:
        hosts = Machines(stack, lambda number: ("sshd", "-D", "-f", tmp_path / "sshd_config", "-p", 2220 + number))
        ports = set(range(2220, 2224))
        assert jobs.wait_until(lambda: ports <= {each.laddr.port for each in psutil.net_connections()}, 30)
        yield env, hosts


def test_ssh_restarts_stops_and_resumes(ssh, tmp_path, out, unbroken):
    (tmp_path / "hosts").write_text("host0\nhost1\n")
    env = jobs.with_faults(tmp_path, ["1 SIGSTOP step 15", "0 slow"]) | ssh[0]
    command = [jobs.LAUNCH / "ssh.sh", tmp_path / "hosts", *SETTINGS, "cluster.heartbeat_timeout_s=10", "--out", out]
    with jobs.started(command, env) as job:
        assert any(line.startswith("Resuming from step 10 ") for line in job.stdout), job.stderr.read()
        assert any(line.startswith("step 11/") for line in job.stdout)
        job.terminate()
        end = jobs.finish(job)
    assert end.returncode == 143 and "restart 1 of 3" in end.stderr, end.stderr
    assert 10 < step_of(list_checkpoints(out)[0]) < 20
    assert jobs.run(command, env).returncode == 0
    assert jobs.wait_until(no_worker_is_left, 20)
    assert_is_unbroken(out, unbroken)


def test_ssh_goes_on_without_the_coordinators_host_and_takes_it_back(ssh, tmp_path, out, unbroken):
    (tmp_path / "hosts").write_text("host0\nhost1\nhost2\nhost3\n")
    env = jobs.with_faults(tmp_path, ["0 slow 1", "0 slow 1"]) | ssh[0] | {"JAXTRAIN_MIN_HOSTS": "3"}
    arguments = [*SETTINGS, *ELASTIC, "cluster.heartbeat_timeout_s=10", "--out", out]
    with (
        jobs.started([jobs.LAUNCH / "ssh.sh", tmp_path / "hosts", *arguments], env) as job,
        ThreadPoolExecutor(1) as pool,
    ):
        ending = pool.submit(jobs.finish, job)
        lose_a_machine_and_get_it_back(ssh[1], 0, out)
        end = ending.result()
    print(end.stdout, end.stderr)
    assert end.returncode == 0 and "3 of 4 hosts, without host0" in end.stderr
    assert_went_from_4_to_3_and_back(out, unbroken, end.stdout)


@pytest.mark.parametrize(
    ("launcher", "found"),
    [
        ([*MPIRUN, "-n", "2", sys.executable], "Open MPI"),
        ([sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"], "torchrun"),
    ],
    ids=["mpirun", "torchrun"],
)
def test_other_launchers(launcher, found, out, unbroken):
    end = jobs.run([*launcher, "-m", "jaxtrain.train", *SETTINGS, "--out", out])
    assert end.returncode == 0 and f"2 processes, found from {found}" in end.stdout, end.stderr
    assert_is_unbroken(out, unbroken)


def test_local_listens_on_127_0_0_1_though_the_hosts_name_points_elsewhere(tmp_path, out):
    command = [jobs.LAUNCH / "local.sh", 2, *SETTINGS, "--out", out]
    with jobs.started(command, jobs.with_faults(tmp_path, ["0 slow"])) as job:
        assert jobs.wait_until(lambda: has_trained(out))
        sockets = [socket for worker in workers() for socket in worker.net_connections()]
        job.terminate()
        assert jobs.finish(job).returncode == 143
    listening = [each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"]
    assert len(listening) >= 3 and set(listening) == {"127.0.0.1"}
