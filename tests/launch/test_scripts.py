"""The launch scripts around a stand-in for Python, ssh and Slurm. tests/launch/real_clusters.py uses the real ones."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from jaxtrain import train
from jaxtrain.job.launchers import find_process
from tests.launch import jobs

AWKWARD = ["two words", "it's", 'a "b"', "$HOME `id` *", "", "back\\slash & more", "line\nbreak", "é"]
SSH = """
while [[ $1 == -* ]]; do
    case $1 in -G) echo "hostname real-$2"; exit ;; -o) shift ;; esac
    shift
done
[[ ! -e down.$1 ]] || exit 255
cd / && HOST=$1 exec sh -c "$2"
"""
SRUN = """
echo "$@" > srun.log
while [[ $1 == --* ]]; do shift; done
[[ ! -e down.node ]] || exit 1
JAXTRAIN_RANK=0 exec "$@"
"""
SLURM = {
    "srun": SRUN,
    "scontrol": 'if [[ $1 == show ]]; then echo node1; else echo "$@" >> scontrol.log; fi',
    "getent": '[[ -n ${ADDRESS:-} ]] && echo "$ADDRESS STREAM $2"',
    "nvidia-smi": 'for ((n = 0; n < ${GPUS:-0}; n++)); do echo "GPU $n: NVIDIA H100"; done',
    "sinfo": 'echo "${NODE_STATE:-}"',
    "squeue": 'if [[ $* == *PENDING* ]]; then echo "${WAITING:-}"; else echo "${JOB_STATE:-RUNNING N/A}"; fi',
}
SAVE = 'if ((JAXTRAIN_RANK == 0)); then echo "jaxtrain-saved-step 5" >&2; fi'


class Launcher:
    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.ranks = 1 if name == "slurm" else 2
        self.first = {"local": ["2"], "ssh": ["hosts"], "slurm": []}[name]
        (folder / "hosts").write_text("first\nme@second\n")
        for tool, text in {"ssh": SSH, **SLURM}.items():
            jobs.executable(folder / tool, text)

    def start(self, body, *arguments, **env):
        """`body` stands for Python."""
        record = (
            'printf "%s\\0" "$@" > arguments.$JAXTRAIN_RANK; env > env.$JAXTRAIN_RANK; echo >> starts.$JAXTRAIN_RANK'
        )
        env = {
            "JAXTRAIN_PYTHON": jobs.executable(self.folder / "my python", f"{record}\n{body}"),
            "JAXTRAIN_PORT": "1234",
            "JAXTRAIN_GRACE_S": "60",
            "SLURM_JOB_ID": "7",
            "PATH": f"{self.folder}:{os.environ['PATH']}",
        } | env
        return jobs.started([jobs.LAUNCH / f"{self.name}.sh", *self.first, *arguments], env, self.folder)

    def run(self, body, *arguments, **env):
        with self.start(body, *arguments, **env) as job:
            return jobs.finish(job)

    def each(self, name):
        return [path.read_text() for path in sorted(self.folder.glob(f"{name}.*"))]

    def places(self):
        return [find_process(dict(re.findall(r"(?m)^(JAXTRAIN_\w+)=(.*)$", env))) for env in self.each("env")]

    def wait_until_ready(self):
        assert jobs.wait_until(lambda: len(self.each("ready")) == self.ranks)


@pytest.fixture(params=["local", "ssh", "slurm"])
def launcher(request, tmp_path):
    (folder := tmp_path / "it's here").mkdir()
    return Launcher(request.param, folder)


def until(name):
    trap = f'trap "echo > stopped.$JAXTRAIN_RANK; exit 143" {name}'
    return f"{trap}; echo > ready.$JAXTRAIN_RANK; while :; do sleep 0.05; done"


def test_arguments_arrive_intact(launcher):
    assert launcher.run("", *AWKWARD).returncode == 0
    assert launcher.each("arguments") == ["\0".join(["-m", "jaxtrain", "train", *AWKWARD, ""])] * launcher.ranks


def test_doctor_runs_once(launcher):
    assert launcher.run("exit 1", "doctor", "--json").returncode == 1
    assert launcher.each("arguments") == ["-m\0jaxtrain\0doctor\0--json\0"] * launcher.ranks
    assert launcher.each("starts") == ["\n"] * launcher.ranks


@pytest.mark.parametrize(("status", "starts"), [(1, 3), (134, 3), (2, 1), (3, 1), (143, 1)])
def test_only_a_crash_is_restarted_and_only_so_often(launcher, status, starts):
    assert launcher.run(f"exit {status}", JAXTRAIN_RESTARTS="2").returncode == status
    assert launcher.each("starts") == ["\n" * starts] * launcher.ranks


def test_a_save_renews_the_restarts(launcher):
    body = f"if (($(wc -l < starts.$JAXTRAIN_RANK) < 3)); then {SAVE}; sleep 0.3; fi; exit 1"
    end = launcher.run(body, JAXTRAIN_RESTARTS="1")
    assert launcher.each("starts") == ["\n" * 3] * launcher.ranks and "jaxtrain-saved" not in end.stderr


def test_a_bad_limit_is_refused(launcher):
    end = launcher.run("", JAXTRAIN_RESTARTS="many")
    assert end.returncode == 2 and "JAXTRAIN_RESTARTS" in end.stderr and not launcher.each("starts")


@pytest.mark.parametrize("launcher", ["local", "ssh"], indirect=True)
class TestSupervising:
    def test_each_process_learns_its_place(self, launcher):
        launcher.run("")
        coordinator, local_count = ("127.0.0.1:1234", 2) if launcher.name == "local" else ("real-first:1234", 1)
        places = [(each.rank, each.count, each.coordinator, each.local_count) for each in launcher.places()]
        assert places == [(rank, 2, coordinator, local_count) for rank in range(2)]

    def test_a_signal_to_the_launcher_reaches_every_process(self, launcher):
        with launcher.start(until("TERM")) as job:
            launcher.wait_until_ready()
            job.terminate()
            assert jobs.finish(job).returncode == 143
        assert launcher.each("stopped") == launcher.each("starts") == ["\n"] * 2

    def test_a_frozen_process_is_ended_and_errors_carry_the_rank(self, launcher):
        body = "if ((JAXTRAIN_RANK)); then echo broken >&2; exit 1; fi; kill -STOP $$; exec sleep 600"
        end = launcher.run(body, JAXTRAIN_GRACE_S="1", JAXTRAIN_RESTARTS="0")
        assert end.returncode == 1 and re.search(r"\[rank 1( on me@second)?\] broken", end.stderr)


@pytest.mark.parametrize("launcher", ["ssh"], indirect=True)
class TestSsh:
    def test_hosts_stop_when_the_launcher_is_killed(self, launcher):
        with launcher.start(until("TERM"), TMPDIR=str(launcher.folder)) as job:
            launcher.wait_until_ready()
            job.kill()
            jobs.finish(job)
        assert launcher.each("stopped") == ["\n"] * 2

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_a_host_file_as_people_save_it(self, launcher, encoding):
        text = "a slots=1\r\n# Café\r\n\r\n  b\t# spare\r\nme@a"
        (launcher.folder / "hosts").write_bytes(text.encode(encoding))
        assert launcher.run("").returncode == 0
        assert [(each.local_rank, each.local_count) for each in launcher.places()] == [(0, 2), (0, 1), (1, 2)]

    @pytest.mark.parametrize(
        ("hosts", "arguments", "local_counts"),
        [
            ("a\nb", [], [3] * 6),
            ("a slots=2\nb slots=2", [], [2] * 4),
            ("a slots=1\nb slots=1", [], [1] * 2),
            ("a\nb", ["--platform", "cpu"], [1] * 2),
            ("a", [], [1]),
        ],
    )
    def test_several_hosts_run_one_process_a_gpu_or_their_slots(self, launcher, hosts, arguments, local_counts):
        (launcher.folder / "hosts").write_text(hosts)
        assert launcher.run("", *arguments, GPUS="3", JAX_PLATFORMS="").returncode == 0
        assert [each.local_count for each in launcher.places()] == local_counts

    def test_a_host_that_is_cut_off_is_waited_for_at_no_cost_in_restarts(self, launcher):
        outage = "if mkdir once; then touch down.first; (sleep 1.5; rm down.first) &>/dev/null & exit 1; fi"
        end = launcher.run(f"if ((JAXTRAIN_RANK == 0)); then {outage}; fi", JAXTRAIN_RESTARTS="1")
        assert end.returncode == 0 and "does not answer. Waiting" in end.stderr

    def test_another_host_looks_up_the_coordinator(self, launcher):
        launcher.run("", ADDRESS="10.0.0.7")
        assert [each.coordinator for each in launcher.places()] == ["10.0.0.7:1234"] * 2

    @pytest.mark.parametrize(
        ("text", "message"), [("a\n-v", "line 2"), ("a b", "line 1"), ("a slots=0", "line 1"), ("# none", "no host")]
    )
    def test_a_bad_host_file(self, launcher, text, message):
        (launcher.folder / "hosts").write_text(text)
        end = launcher.run("")
        assert end.returncode == 2 and message in end.stderr and not launcher.each("starts")


@pytest.mark.parametrize("launcher", ["slurm"], indirect=True)
@pytest.mark.parametrize(("asked", "is_split"), [({}, True), ({"SLURM_NTASKS_PER_NODE": "1"}, False)])
def test_slurm_runs_one_process_a_gpu_unless_told_otherwise(launcher, asked, is_split):
    launcher.run(
        "",
        SLURM_JOB_NUM_NODES="2",
        SLURM_JOB_NODELIST="n[1-2]",
        SLURM_GPUS_ON_NODE="8",
        JAX_PLATFORMS="",
        ADDRESS="10.0.0.7",
        **asked,
    )
    assert launcher.each("srun")[0].startswith("--ntasks=16 --ntasks-per-node=8 ") == is_split
    assert "JAXTRAIN_FIRST_NODE=10.0.0.7" in launcher.each("env")[0]


@pytest.mark.parametrize("launcher", ["slurm"], indirect=True)
@pytest.mark.parametrize(("so_far", "calls"), [("1", ["requeue 7\n"]), ("2", [])])
def test_slurm_requeues_before_the_time_limit(launcher, so_far, calls):
    with launcher.start(until("USR1"), SLURM_RESTART_COUNT=so_far, JAXTRAIN_REQUEUES="2") as job:
        launcher.wait_until_ready()
        job.send_signal(signal.SIGUSR1)
        jobs.finish(job)
    assert (launcher.each("stopped"), launcher.each("scontrol")) == (["\n"], calls)


@pytest.mark.parametrize("launcher", ["ssh"], indirect=True)
class TestHostsThatComeAndGo:
    def run(self, launcher, *starts, **env):
        """Rank 0 does one of `starts` at each start, and then ends the job. Returns its place at each."""
        cases = "".join(f"{number}) {body};;\n" for number, body in enumerate(starts, 1))
        body = f"""
            trap 'exit 143' TERM
            if ((JAXTRAIN_RANK)); then exec sleep 600; fi
            echo $HOST $JAXTRAIN_PROCESSES $JAXTRAIN_COORDINATOR >> history
            case $(wc -l < history) in {cases} *) exit 3;; esac
            while :; do sleep 0.05; done"""
        (launcher.folder / "hosts").write_text("a\nb\nb\n")
        end = launcher.run(body, **{"JAXTRAIN_MIN_HOSTS": "1", "JAXTRAIN_GRACE_S": "0"} | env)
        history = launcher.folder / "history"
        return end, history.read_text().splitlines() if history.exists() else []

    @pytest.mark.parametrize("status", [137, 143])
    def test_a_lost_host_is_dropped_and_taken_back_at_a_save(self, launcher, status):
        end, history = self.run(launcher, f"touch down.a; exit {status}", f"rm down.a; {SAVE}")
        assert history == ["a 3 real-a:1234", "b 2 real-b:1234", "a 3 real-a:1234"]
        assert "1 of 2 hosts, without a." in end.stderr and end.stderr.count("restart 1 of") == 1

    def test_a_host_that_comes_back_unfit_is_dropped_again(self, launcher):
        (launcher.folder / "down.b").touch()
        end, history = self.run(launcher, f"rm down.b; {SAVE}", "exit 2")
        assert "without b" in end.stderr and [line[:3] for line in history] == ["a 1", "a 3", "a 1"]

    def test_bad_input_ends_the_job_only_if_it_has_never_saved(self, launcher):
        end, history = self.run(launcher, "exit 2", f"{SAVE}; sleep 0.5; exit 1", "exit 2")
        assert (end.returncode, len(history)) == (2, 1)
        end, history = self.run(launcher, "exit 2", f"{SAVE}; sleep 0.5; exit 1", "exit 2")
        assert (end.returncode, len(history)) == (3, 4)

    def test_below_the_minimum_it_waits(self, launcher):
        outage = "touch down.b; (sleep 1.5; rm down.b) &>/dev/null & exit 1"
        end, history = self.run(launcher, outage, JAXTRAIN_MIN_HOSTS="2")
        assert "Waiting for them" in end.stderr and [line[:3] for line in history] == ["a 3", "a 3"]

    @pytest.mark.parametrize(
        ("env", "message"),
        [
            ({"JAXTRAIN_MIN_HOSTS": "3"}, "JAXTRAIN_MIN_HOSTS=2 would work"),
            ({"JAXTRAIN_MIN_HOSTS": "2", "JAXTRAIN_HOST_CHECK": 'test "$HOST" = a'}, "no answer from b,"),
            ({"JAXTRAIN_COORDINATOR": "a:1"}, "JAXTRAIN_PORT"),
        ],
    )
    def test_what_cannot_work_is_refused(self, launcher, env, message):
        end, history = self.run(launcher, **env)
        assert (end.returncode, history) == (2, []) and message in end.stderr


@pytest.mark.parametrize("launcher", ["slurm"], indirect=True)
@pytest.mark.parametrize(
    ("body", "env", "requeues"),
    [
        ("exit 143", {"JOB_STATE": "RUNNING   2026-01-01T00:00:00"}, True),
        ("exit 143", {"JOB_STATE": "COMPLETING   2026-01-01T00:00:00"}, False),
        ("touch down.node; exit 1", {}, True),
        (SAVE, {"NODE_STATE": "idle"}, True),
        (SAVE, {"NODE_STATE": "idle*"}, False),
        (SAVE, {"NODE_STATE": "idle", "WAITING": "Resources"}, False),
    ],
    ids=["preempted", "cancelled", "node-lost", "node-back", "node-silent", "others-wait"],
)
def test_when_slurm_requeues(launcher, body, env, requeues):
    (launcher.folder / "slurm-7.nodes").write_text("4 node[1-4]\n")
    place = {"SLURM_JOB_NUM_NODES": "3", "SLURM_RESTART_COUNT": "1", "SLURM_JOB_PARTITION": "all"}
    launcher.run(f"trap 'exit 143' USR1; {body}; sleep 1", **place, **env)
    assert launcher.each("scontrol") == ["requeue 7\n"] * requeues and launcher.each("starts") == ["\n"]


def test_the_first_process_of_a_container_ends_on_sigterm():
    code = """
import os, signal, sys, time
from jaxtrain.__main__ import main
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # As the kernel does for process 1.
os.getpid, sys.argv = lambda: 1, ["jaxtrain", "--version"]
main()
signal.raise_signal(signal.SIGTERM)
"""
    assert jobs.run([sys.executable, "-c", code]).returncode == 143


def test_shellcheck():
    shellcheck = Path(sys.executable).with_name("shellcheck")
    end = subprocess.run([shellcheck, "-x", *jobs.LAUNCH.glob("*.sh")], capture_output=True, text=True)
    assert end.returncode == 0, end.stdout


@pytest.mark.slow
def test_the_kubernetes_manifest_passes_its_schema_and_starts_a_job(tmp_path):
    service, job = yaml.safe_load_all((jobs.LAUNCH / "kubernetes.yaml").read_text())
    for resource in (service, job):
        kubernetes_validate.validate(resource, "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job | {"spec": job["spec"] | {"completion": 2}}, "1.33", strict=True)

    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    script, gpus = container["command"]
    launcher = Launcher("local", tmp_path)
    env = {variable["name"]: variable.get("value", "1") for variable in container["env"]}
    launcher.first = [gpus]
    assert Path(script).name == "local.sh" and launcher.run("exit 1", **env).returncode == 1
    assert launcher.each("starts") == ["\n"] * 8 and "NCCL_SOCKET_IFNAME" not in launcher.each("env")[0]
    assert sorted((each.rank, each.local_rank) for each in launcher.places()) == [(8 + n, n) for n in range(8)]
    process = launcher.places()[0]
    assert process.count == 8 * job["spec"]["completions"] == 8 * job["spec"]["parallelism"]
    assert process.address[0] == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert pod["subdomain"] == service["metadata"]["name"]
    args = train.run_parser("train", None).parse_known_intermixed_args([a for a in container["args"] if "/" not in a])[
        0
    ]
    assert train.config_from(args).mesh.tp == container["resources"]["limits"]["nvidia.com/gpu"]
