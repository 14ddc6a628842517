"""Race trainers: the same weights, batches and cores, taking turns, with their losses compared."""

import contextlib
import dataclasses
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from jaxtrain.config import load_config, resolve
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.architectures import config_json, model_type_of
from jaxtrain.huggingface.weights.tensor_names import TensorNames
from jaxtrain.parallel.traced.flops import model_flops_per_token

WARM_UP_STEPS = 2
# Rounding differences grow with every update, so only the first losses can be held to a tight bound.
COMPARED_STEPS = 5
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 1e-2}


class BenchmarkError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Host:
    enter: tuple = ()  # What a command starts with, to run there.
    interface: str = "lo"
    address: str = "127.0.0.1"

    def bytes_sent(self):
        return int(
            subprocess.check_output([*self.enter, "cat", f"/sys/class/net/{self.interface}/statistics/tx_bytes"])
        )


@dataclasses.dataclass
class Contender:
    name: str
    worker: str
    options: dict = dataclasses.field(default_factory=dict)
    python: tuple = (sys.executable,)
    environment: dict = dataclasses.field(default_factory=dict)
    processes: int = 1
    folder: Path = Path(__file__).parent  # Where its worker's script is.
    hosts: list = dataclasses.field(default_factory=list)  # One for each process; by default, this machine.


@dataclasses.dataclass
class Result:
    """`rates` holds the tokens a second of each turn, and `peaks` the FLOP/s of the best matmul after it."""

    name: str
    facts: dict
    losses: list = dataclasses.field(default_factory=list)
    rates: list = dataclasses.field(default_factory=list)
    cpu_seconds: list = dataclasses.field(default_factory=list)
    sent: list = dataclasses.field(default_factory=list)  # The bytes of a step between its hosts, if it has any.
    peaks: list = dataclasses.field(default_factory=list)

    @property
    def rate(self):
        return statistics.median(self.rates)


def configured(settings, mesh="dp=1"):
    return resolve(load_config(*settings, mesh=mesh))


def flops_per_token(config):
    """A race's rows hold one document each."""
    return model_flops_per_token(config.model, (config.data.seq_len + 1) / 2)


def race(config, contenders, rounds, platform="cpu", steps=1, matmul_sizes=()):
    """Each contender's `Result`. A GPU cannot hold two trainers at once, so there they run one after another."""
    tokens = config.train.global_batch * config.data.seq_len
    results = []
    with tempfile.TemporaryDirectory() as folder:
        _write_job(Path(folder), config, platform)
        if any(contender.worker == "torch" for contender in contenders):
            _write_for_transformers(Path(folder), config)
        for group in [[contender] for contender in contenders] if platform == "gpu" else [contenders]:
            with contextlib.ExitStack() as stack:
                teams = [stack.enter_context(_Team(contender, Path(folder), matmul_sizes)) for contender in group]
                turns = [(team, Result(team.name, team.answers()[0])) for team in teams]
                for team, result in turns:
                    result.losses += team.train(WARM_UP_STEPS)[2]
                for index in range(rounds):
                    for team, result in turns[:: -1 if index % 2 else 1]:
                        before = team.bytes_sent()
                        seconds, cpu_seconds, losses = team.train(steps)
                        result.sent.append((team.bytes_sent() - before) / steps)
                        result.rates.append(steps * tokens / seconds)
                        result.cpu_seconds.append(cpu_seconds / steps)
                        result.losses += losses
                        if matmul_sizes and index % 3 == 0:
                            result.peaks.append(team.ask("peak")[0]["flops"])
                results += [result for _, result in turns]
    return results


def checked_loss_gap(ours, theirs, precision):
    """The largest relative difference over the first steps. A trainer whose losses differ did other work: an error."""
    first, second = (np.array(result.losses[:COMPARED_STEPS]) for result in (ours, theirs))
    gap = float(np.max(np.abs(first - second) / first))
    if not gap <= LOSS_TOLERANCE[precision]:
        raise BenchmarkError(f"{theirs.name}'s losses {theirs.losses} are not {ours.name}'s {ours.losses}.")
    return gap


def speed_ratios(ours, theirs):
    """Our rate over theirs, turn by turn."""
    return [mine / other for mine, other in zip(ours.rates, theirs.rates, strict=True)]


def table(results, precision):
    """Lines of Markdown, with ours first."""
    ours = results[0]
    lines = [
        "| trainer | tokens/s, median (range) | ours over it, by turn | CPU s a step | compiled MiB | loss gap | |",
        "|---|---|---|---|---|---|---|",
    ]
    for result in results:
        gap, ratios = checked_loss_gap(ours, result, precision), speed_ratios(ours, result)
        memory = result.facts.get("compiled_bytes")
        cells = [
            result.name,
            spread(result.rates, ",.0f"),
            "" if result is ours else spread(ratios, ".2f"),
            f"{statistics.median(result.cpu_seconds):.2f}",
            f"{memory / 2**20:,.0f}" if memory else "",
            "" if result is ours else f"{gap:.0e}",
            result.facts["version"],
        ]
        lines.append(f"| {' | '.join(cells)} |")
    first_losses = ", ".join(f"{loss:.4f}" for loss in ours.losses[:COMPARED_STEPS])
    return [*lines, "", f"Losses compared: {first_losses}."]


def spread(values, style):
    return f"{statistics.median(values):{style}} ({min(values):{style}}–{max(values):{style}})"


def _write_job(folder, config, platform):
    random = np.random.default_rng(0)
    for name, weight in blueprint_of(config.model).weights.items():
        np.save(folder / f"{name}.npy", weight.mean + weight.std * random.standard_normal(weight.shape, np.float32))
    # Zipf's law gives the loss something to fall towards, so that a wrong update shows.
    shape = 64, config.train.global_batch, config.data.seq_len + 1
    np.save(folder / "tokens.npy", (random.zipf(1.2, shape) % config.model.vocab).astype(np.int32))
    job = {"config": config.model_dump(mode="json"), "platform": platform}
    job["tensors"] = {}  # The workers that `earlier` takes from old commits read this key.
    (folder / "job.json").write_text(json.dumps(job))


def _write_for_transformers(folder, config):
    names = TensorNames.published(config.model, model_type_of(config.model))
    tensors = names.write(lambda name, index: np.load(folder / f"{name}.npy", mmap_mode="r")[index], np.float32)
    safetensors.numpy.save_file(dict(tensors), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config_json(config.model, config.data.seq_len)))


class _Team(contextlib.AbstractContextManager):
    """A contender's processes, each on its share of the cores."""

    def __init__(self, contender, folder, matmul_sizes):
        self.name, self.workers, self._hosts = contender.name, [], contender.hosts
        own = Path(tempfile.mkdtemp(dir=folder))
        self.log = own / "log"
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        cores, count = sorted(os.sched_getaffinity(0)), contender.processes
        hosts = contender.hosts or [Host()] * count
        for rank, host in enumerate(hosts):
            place = {"rank": rank, "processes": count, "meeting": str(own / "meeting"), "matmul_sizes": matmul_sizes}
            environment = os.environ | contender.environment
            environment |= {"JAXTRAIN_PROCESSES": str(count), "JAXTRAIN_RANK": str(rank)}
            environment |= {"JAXTRAIN_COORDINATOR": f"{hosts[0].address}:{port}", "GLOO_SOCKET_IFNAME": host.interface}
            share = ",".join(map(str, cores[rank::count] or cores))
            script = contender.folder / f"{contender.worker}_worker.py"
            command = ["taskset", "-c", share, *contender.python, script, folder, json.dumps(contender.options | place)]
            with self.log.open("a") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                self.workers.append(
                    subprocess.Popen([*host.enter, *command], cwd=own, env=environment, text=True, **pipes)
                )

    def bytes_sent(self):
        return sum(host.bytes_sent() for host in self._hosts)

    def ask(self, request):
        for worker in self.workers:
            print(request, file=worker.stdin, flush=True)
        return self.answers()

    def answers(self):
        lines = [worker.stdout.readline() for worker in self.workers]
        if not all(lines):
            raise BenchmarkError(f"{self.name} stopped:\n{self.log.read_text()[-3000:]}")
        return [json.loads(line) for line in lines]

    def train(self, steps):
        """The slowest rank's seconds, all ranks' CPU seconds, and the losses averaged over ranks."""
        answers = self.ask(steps)
        losses = np.mean([answer["losses"] for answer in answers], axis=0).tolist()
        return max(a["seconds"] for a in answers), sum(a["cpu_seconds"] for a in answers), losses

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()
            worker.communicate()
