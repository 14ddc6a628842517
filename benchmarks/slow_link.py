"""Two hosts on a slow link: the bytes and the time of a step, beside the defaults here and at an earlier commit, with
the pipeline's tables at its ends and with two levels of exchange.

sudo python -m benchmarks.slow_link COMMIT [--mbits 200] [--rounds 5]

It needs `ip` and `tc`. The hosts are network namespaces inside one of its own, so the machine's network is not touched.
"""

import argparse
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import contenders, harness
from benchmarks.peers.earlier import ROOT, at_commit, extract

COMMON = ["model.preset=small", "train.precision=fp32", "data.seq_len=256"]
# The mesh, the settings, and the one that is new. Each host has half of the ranks.
CASES = {
    "pipeline": ("pp=2", "model.vocab=512 train.global_batch=32 train.micro_batch=2", "parallel.tables=ends"),
    "experts": (
        "ep=4",
        "model.layers=2 model.experts=16 model.top_k=6 model.mlp=128 model.vocab=512 train.global_batch=8",
        "parallel.exchange=two_level",
    ),
}
ADDRESSES = "10.77.0.1", "10.77.0.2"
INSIDE = "JAXTRAIN_OWN_NAMESPACES"


def run(command: str) -> str:
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


def pair_of_hosts(name: str, mbits: float) -> list[harness.Host]:
    names = [f"{name}-{rank}" for rank in range(2)]
    for host in names:
        run(f"ip netns add {host}")
    run(f"ip link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}")
    for host, address in zip(names, ADDRESSES, strict=True):
        for command in "link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0":
            run(f"ip -n {host} {command}")
        run(f"tc -n {host} qdisc add dev eth0 root tbf rate {mbits}mbit burst 32kb latency 500ms")
    return [harness.Host(("ip", "netns", "exec", host), "eth0", it) for host, it in zip(names, ADDRESSES, strict=True)]


def compare(case: str, tree: str, args: argparse.Namespace) -> bool:
    mesh, own, new = CASES[case]
    settings = [*COMMON, *own.split()]
    usual = contenders.ours(settings, mesh, processes=2)
    field = [dataclasses.replace(contenders.ours([*settings, new], mesh, processes=2), name=new), usual]
    field.append(at_commit(usual, args.commit, tree))
    for number, contender in enumerate(field):
        contender.hosts = pair_of_hosts(f"{case}{number}", args.mbits)
        contender.environment.setdefault("PYTHONPATH", str(ROOT))
    config = harness.configured(settings, mesh)
    results = harness.race(config, field, args.rounds)
    sent = [statistics.median(result.sent) for result in results]
    print(f"{case}, {mesh}\n| trainer | MiB a step | s a step | its time over the first's |\n|---|---|---|---|")
    for result, size in zip(results, sent, strict=True):
        harness.checked_loss_gap(results[0], result, "fp32")
        seconds, ratios = config.train.global_batch * 256 / result.rate, harness.speed_ratios(results[0], result)
        print(f"| {result.name} | {size / 2**20:.1f} | {seconds:.2f} | {harness.spread(ratios, '.2f')} |", flush=True)
    return sent[0] < min(sent[1:]) and results[0].rate > max(it.rate for it in results[1:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--mbits", type=float, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    if INSIDE not in os.environ:
        again = ["unshare", "--net", "--mount", sys.executable, "-m", "benchmarks.slow_link", *sys.argv[1:]]
        return subprocess.run(again, env=os.environ | {INSIDE: "yes"}, check=False).returncode
    run("mount -t tmpfs none /run")
    with tempfile.TemporaryDirectory() as tree:
        extract(args.commit, Path(tree))
        wins = [compare(case, tree, args) for case in args.cases]
    return int(not all(wins))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except harness.BenchmarkError as error:
        sys.exit(str(error))
