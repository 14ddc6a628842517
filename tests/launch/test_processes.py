"""Jobs of 2 and 4 real processes, against one."""

import contextlib
import ipaddress
import json
import runpy
import shutil
import socket
import sys

import pytest

from jaxtrain.checkpoints.folders import list_checkpoints, step_of
from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from jaxtrain.engine.running.layout_trials import chosen_to_differ, name_of
from jaxtrain.engine.starting.elasticity import plan_for
from jaxtrain.generate import generate
from jaxtrain.planner import load_cluster
from tests.launch import jobs
from tests.training import EXPERTS, SMALL, column, write_text

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]
AXES = ("dp", "tp", "cp", "pp", "ep")
HALF = "train.steps=3"
TUNING = ["lora.rank=2", "train.objective=dpo", "data.seq_len=32", "model.layers=1", "optimizer.lr=0.01"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(scope="module")
def settings(folder):
    return [*SMALL, f"data.train={write_text(folder / 'squares.jsonl')}"]


@pytest.fixture(scope="module")
def alone(folder, settings):
    """One process's losses."""
    runs = {"dense": ["train.steps=12"], "experts": [*EXPERTS, HALF]}
    return {
        name: column(train(load_config(*settings, *more), folder / name, quiet=True).out, "loss")
        for name, more in runs.items()
    }


def write_pairs(folder):
    pairs = [{"prompt": f"{n} is", "chosen": " good", "rejected": " bad" + "!" * (n % 3)} for n in range(40)]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    return folder / "pairs.jsonl"


REWARDS = """
import os, time
from jaxtrain.objectives import reward

@reward
def length(row, reply):
    return len(reply.encode())

@reward
def stuck(row, reply):
    time.sleep(100 * int(os.environ["JAXTRAIN_RANK"]))
    return 0
"""


def sampling_settings(folder):
    (folder / "rewards.py").write_text(REWARDS)
    own = "train.objective=grpo grpo.reward=length grpo.group=2 grpo.max_tokens=4 model.layers=1"
    return [*own.split(), HALF, f"data.train={write_pairs(folder)}"]


def distilling_settings(folder):
    return ["train.objective=distill", f"distill.teacher={folder}/dp-4", "model.layers=1", "train.steps=2"]


def run_job(folder, count, tasks):
    path, port = folder / f"tasks-{count}.json", jobs.free_port()
    path.write_text(json.dumps(tasks))
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", "tests.launch.worker", path]
        workers = []
        for rank in range(count):
            (home := folder / f"host-{rank}").mkdir(exist_ok=True)
            workers.append(stack.enter_context(jobs.started(command, jobs.place(rank, count, port), home)))
        ends = [jobs.finish(worker) for worker in workers]
    assert [end.returncode for end in ends] == [0] * count, "\n".join(end.stderr for end in ends)
    by_rank = [json.loads(path.with_suffix(f".{rank}").read_text()) for rank in range(count)]
    return {name: [results[name] for results in by_rank] for name in tasks} | {"stdout": [end.stdout for end in ends]}


def axis_tasks(folder, settings, count, meshes):
    more = {"dp": ["parallel.zero=3", "checkpoint.every=3"], "ep": EXPERTS}
    return {
        axis: {"arguments": [*settings, HALF, *more.get(axis, []), "--mesh", mesh, "--out", f"{folder}/{axis}-{count}"]}
        for axis, mesh in zip(AXES, meshes, strict=True)
    }


@pytest.fixture(scope="module")
def four(folder, settings):
    return run_job(folder, 4, axis_tasks(folder, settings, 4, [f"{axis}=4" for axis in AXES]))


@pytest.fixture(scope="module")
def two(folder, settings, four):
    """Each process has two devices, which `tp` joins."""
    tasks = axis_tasks(folder, settings, 2, ["tp=4" if axis == "tp" else f"{axis}=2,tp=2" for axis in AXES])
    shutil.copytree(folder / "dp-4", folder / "resumed-2")
    other_text = write_text(folder / "other.jsonl", first=50)

    def task(name, *more, **extras):
        arguments = [*settings, "parallel.zero=3", "checkpoint.every=9", *more, "--mesh", "dp=2,tp=2"]
        return {name: {"arguments": [*arguments, "--out", str(folder / name)], **extras}}

    # The same path leads each process to a file of its own, as on hosts that share no disk.
    own = "/proc/self/cwd"
    write_text(folder / "host-0/only-here.jsonl")
    for rank in range(2):
        write_text(folder / f"host-{rank}/text.jsonl", first=rank)
    doctor = ["--json", "--largest-mib", "0.001", "--out", str(folder / "cluster.yaml"), "--storage", str(folder)]
    tasks |= task("resumed-2")
    tasks |= task("tuned", *TUNING, HALF, f"data.train={write_pairs(folder)}")
    tasks |= task("sampled", *sampling_settings(folder), "--import", str(folder / "rewards.py"))
    tasks |= task("stuck", *sampling_settings(folder), "grpo.reward=stuck", "grpo.reward_timeout_s=0.5")
    tasks |= task("taught", *distilling_settings(folder), f"distill.cache={folder}/scores-2")
    tasks |= task("seed", last_rank_arguments=["train.seed=5"])
    tasks |= task("version", last_rank_version="0.0.1")
    tasks |= task("data", f"data.train={own}/text.jsonl")
    tasks |= task("missing", f"data.train={own}/only-here.jsonl")
    tasks |= task("compiling", signal_in="compile_step")
    tasks |= task("evaluating", f"data.eval={other_text}", "train.eval_every=2", signal_in="evaluate")
    tasks |= task("slow", "train.steps=34", "checkpoint.every=0", slow_in="step")
    prompts = str(folder / "dp-4"), "--prompts", str(folder / "pairs.jsonl"), "--max-tokens", "4", "--json"
    tasks["generate"] = {"command": "generate", "arguments": [*prompts, "--mesh", "dp=2,tp=2"]}
    tasks["doctor"] = {"command": "doctor", "arguments": [*doctor, "--storage", "."]}
    return run_job(folder, 2, tasks)


def statuses(results):
    return [result["status"] for result in results]


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize(("job", "count"), [("two", 2), ("four", 4)])
def test_an_axis_across_processes_gives_one_processes_losses(job, count, axis, folder, alone, request):
    assert statuses(request.getfixturevalue(job)[axis]) == [0] * count
    expected = alone["experts" if axis == "ep" else "dense"][:3]
    assert column(folder / f"{axis}-{count}", "loss") == pytest.approx(expected, abs=1e-5)


def test_a_checkpoint_of_four_processes_resumes_on_two_and_one(folder, settings, two, alone):
    shutil.copytree(folder / "dp-4", folder / "resumed-1")
    assert train(load_config(*settings), folder / "resumed-1", quiet=True).steps_run == 3
    assert f"Resuming from step 3 of {folder / 'resumed-2'}" in two["stdout"][0]
    for name in ("resumed-1", "resumed-2"):
        assert column(folder / name, "loss") == pytest.approx(alone["dense"][:6], abs=1e-5)


def test_two_processes_sample_what_one_does_and_a_stuck_reward_stops_both(folder, settings, two):
    assert statuses(two["sampled"]) == [0, 0] and statuses(two["stuck"]) == [2, 2]
    assert all("stuck took over 0.5 s" in it["errors"] and "on rank 1" in it["errors"] for it in two["stuck"])
    runpy.run_path(str(folder / "rewards.py"))
    one = train(load_config(*settings, *sampling_settings(folder)), folder / "sampled-alone", quiet=True).out
    assert column(folder / "sampled", "replies") == column(one, "replies")
    assert column(folder / "sampled", "loss") == pytest.approx(column(one, "loss"), abs=1e-5)


def test_two_processes_distil_and_generate_what_one_does(folder, settings, two):
    assert statuses(two["taught"]) == statuses(two["generate"]) == [0, 0]
    one = train(load_config(*settings, *distilling_settings(folder)), folder / "taught-alone", quiet=True).out
    assert column(folder / "taught", "objective") == pytest.approx(column(one, "objective"), abs=1e-5)
    printed = [[json.loads(it) for it in out.splitlines() if '"prompt_ids"' in it] for out in two["stdout"]]
    assert printed == [generate(folder / "dp-4", prompts=folder / "pairs.jsonl", max_tokens=4), []]


def test_dpo_with_adapters_on_two_processes_resumes_on_one(folder, settings, two):
    assert statuses(two["tuned"]) == [0, 0]
    config = load_config(*settings, *TUNING, f"data.train={write_pairs(folder)}")
    assert train(config, folder / "tuned", quiet=True).steps_run == 3
    whole = column(train(config, folder / "tuned-alone", quiet=True).out, "loss")
    assert column(folder / "tuned", "loss") == pytest.approx(whole, abs=1e-5)
    assert whole[-1] < whole[0] - 1e-3


def test_each_process_reads_its_own_rows_and_only_the_first_speaks(four):
    assert [result["rows_read"] for result in four["dp"]] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert four["stdout"][1:] == [""] * 3
    assert "4 processes, found from JAXTRAIN_PROCESSES" in four["stdout"][0] and "Gloo" not in four["stdout"][0]
    assert four["stdout"][0].count("crosses nodes") == 1


def test_every_socket_is_on_loopback(two):
    addresses = [ipaddress.ip_address(ip) for result in two["dp"] for ip in result["listening"]]
    assert len(addresses) >= 3 and all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)


def test_processes_that_disagree_are_named_before_the_first_step(folder, two):
    host = socket.gethostname()
    assert statuses(two["seed"]) == statuses(two["data"]) == statuses(two["missing"]) == [2, 2]
    for rank in range(2):
        assert f"error: rank {rank} on {host}: " in two["seed"][rank]["errors"]
        assert f"train.seed is 0 for rank 0 on {host}, but 5 for rank 1 on {host}" in two["seed"][rank]["errors"]
    assert "data.sources.train.digest is" in two["data"][0]["errors"]
    assert f"rank 1 on {host} could not start" in two["missing"][0]["errors"]
    assert "installed.jaxtrain is" in two["version"][0]["errors"]
    assert not any((folder / name).exists() for name in ("seed", "data", "missing", "version"))


def test_a_signal_to_one_process_during_compilation_or_evaluation_stops_all(folder, two):
    assert statuses(two["compiling"]) == statuses(two["evaluating"]) == [143, 143]
    assert list_checkpoints(folder / "compiling") == []
    assert list(map(step_of, list_checkpoints(folder / "evaluating"))) == [2]


def test_a_slow_rank_is_named(two):
    (warning,) = [line for line in two["stdout"][0].splitlines() if "persistently slow" in line]
    assert warning.startswith(f"warning: rank 1 on {socket.gethostname()} is")


def test_doctor_measures_within_and_across_processes(folder, two):
    report = json.loads(two["stdout"][0][two["stdout"][0].index('{\n  "version"') :])
    assert statuses(two["doctor"]) == [1, 1]
    assert len(report["transfers"]) == 15 and all(transfer["correct"] for transfer in report["transfers"])
    shared, apart = report["storage"]
    assert shared["problems"] == [] and report["problems"] == apart["problems"] and "not shared" in apart["problems"][0]
    assert "not measured" not in load_cluster(folder / "cluster.yaml").source


def test_a_job_tries_three_layouts_through_a_lack_of_memory_and_a_kill(tmp_path, settings, alone):
    more = ["train.steps=12", "checkpoint.every=2", "cluster.heartbeat_timeout_s=10", "cluster.try_layouts=3"]
    first, second, third = chosen_to_differ(plan_for(load_config(*settings, *more, mesh="auto"), 2, "cpu", "").rows)[:3]
    no_room = f"1 full {second.config.mesh}"
    env = jobs.with_faults(tmp_path, [f"{no_room}; 1 SIGKILL step 7", no_room]) | {"JAXTRAIN_GRACE_S": "2"}
    end = jobs.run([jobs.LAUNCH / "local.sh", 2, *settings, *more, "--mesh", "auto", "--out", tmp_path / "run"], env)

    assert end.returncode == 0 and "restart 1 of 3" in end.stderr, end.stderr
    said = end.stdout + end.stderr
    assert [said.count(f"Trying {name_of(row)}.") for row in (first, second, third)] == [1, 1, 2]
    tried = json.loads((tmp_path / "run/summary.json").read_text())["layouts_tried"]
    assert [each["command"] for each in tried] == [row.command for row in (first, second, third)]
    assert "out of memory" in tried[1]["error"] and tried[0]["step_time_s"] > 0 < tried[2]["step_time_s"]
    assert column(tmp_path / "run", "step") == list(range(1, 13))
    assert column(tmp_path / "run", "loss") == pytest.approx(alone["dense"], abs=1e-5)


@pytest.mark.heavy
def test_a_job_survives_kills_freezes_and_signals(folder, settings, alone):
    faults = [
        "1 SIGKILL step 3",
        "0 SIGSTOP step 4",
        "0 SIGKILL save 1",
        "1 SIGSTOP save 2",
        "1 SIGTERM save 1",
        "0 SIGINT step 1",
    ]
    env = jobs.with_faults(folder, faults) | {"JAXTRAIN_RESTARTS": "4", "JAXTRAIN_GRACE_S": "2"}
    out = folder / 'it\'s a "run"'
    limits = ["train.steps=12", "checkpoint.every=2", "cluster.heartbeat_timeout_s=10"]
    command = [jobs.LAUNCH / "local.sh", 2, *settings, *limits, "--out", out]

    first = jobs.run(command, env)
    assert first.returncode == 143, first.stderr
    attempts = first.stderr.split("from the last checkpoint.")
    assert len(attempts) == 5
    for fault, errors in zip(faults[:4], attempts, strict=False):
        survivor = 1 - int(fault[0])
        assert any(
            line.startswith(f"[rank {survivor}]") and "jaxtrain/engine/" in line for line in errors.splitlines()
        ), errors
    for status, end in ((143, first), (130, None), (0, None)):
        end = end or jobs.run(command, env)
        assert end.returncode == status, end.stderr
        assert step_of(list_checkpoints(out)[0]) == column(out, "step")[-1]
    assert column(out, "step") == list(range(1, 13))
    assert column(out, "loss") == pytest.approx(alone["dense"], abs=1e-5)


def start_alone(rank, port, tmp_path):
    command = [sys.executable, "-m", "jaxtrain.train", "cluster.startup_timeout_s=1"]
    end = jobs.run(command, jobs.place(rank, 2, port), cwd=tmp_path)
    assert "Traceback" not in end.stderr and f"rank {rank} on {socket.gethostname()}" in end.stderr
    assert f"127.0.0.1:{port}" in end.stderr and not list(tmp_path.iterdir())
    return end


def test_a_taken_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other_job:
        end = start_alone(0, other_job.getsockname()[1], tmp_path)
    assert end.returncode == 2 and "the port is taken" in end.stderr


@pytest.mark.parametrize(("rank", "cause"), [(1, "cannot be reached"), (0, "another process is late")])
def test_an_absent_coordinator_or_peer(rank, cause, tmp_path):
    end = start_alone(rank, jobs.free_port(), tmp_path)
    assert end.returncode == 1 and cause in end.stderr
    assert "the 2 expected processes" in end.stderr and "cluster.startup_timeout_s" in end.stderr


def test_a_process_that_makes_no_progress_ends_with_its_stack():
    code = """
import threading
from jaxtrain.job.launchers import Process
from jaxtrain.job.faults import Watchdog
with Watchdog(Process(1, 2), 0.2) as watchdog:
    watchdog.doing("on step 7")
    threading.Event().wait()
"""
    end = jobs.run([sys.executable, "-c", code])
    assert end.returncode == 1 and "has been on step 7" in end.stderr and 'File "<string>", line 7' in end.stderr
