"""jaxtrain's step beside transformers on PyTorch and beside MaxText.

python -m benchmarks.peers                                   every CPU comparison
python -m benchmarks.peers short long train.micro_batch=4    some, with a setting for jaxtrain
python -m benchmarks.peers gpu-llama gpu-playbook            on one GPU
"""

import argparse
import functools
import os
import statistics
import sys

from benchmarks.peers import contenders, first_step, harness
from benchmarks.peers.harness import configured, flops_per_token
from jaxtrain import planner
from jaxtrain.errors import InputError, suggest

COMMON = ["data.train=synthetic", "optimizer.schedule=constant", "optimizer.warmup_steps=0"]
# `selective` repeats no matmul, and on a CPU a norm is quicker to compute again than to store and load.
SMALL = ["model.preset=small", "train.recompute=selective", *COMMON]
# Four layers at half the width of the smallest published models, with heads of their real size.
HYBRID = [
    "model.hidden=512",
    "model.vocab=8192",
    "train.global_batch=1",
    "train.recompute=selective",
    "optimizer.lr=3e-4",
]
QWEN35 = "model.preset=tiny-qwen3.5 model.mlp=1792 model.heads=4 model.kv_heads=1 model.head_dim=256 "
QWEN35 += "model.linear_heads=8 model.linear_key_dim=128 model.linear_value_dim=128"
MAMBA2 = "model.preset=tiny-granite-hybrid model.mlp=2048 model.mamba_dim=64 model.mamba_state=128"
# nanotron, playbook-1b, 8 H100s, 32 sequences a GPU a step: the best such run in the playbook's measurements.
NANOTRON_TOKENS_PER_S = 40_150


def one_device(rows, length, changes, rounds):
    shared = [*SMALL, f"train.global_batch={rows}", f"data.seq_len={length}"]
    config = configured(shared)
    field = [
        contenders.ours(shared + changes, "dp=1"),
        contenders.pytorch("transformers, eager"),
        contenders.pytorch("transformers, torch.compile", compile=True),
    ]
    results = harness.race(config, field, rounds, matmul_sizes=[1024, 2048])
    xla, pytorch = (statistics.median(result.peaks) for result in results[:2])
    mfu = results[0].rate * flops_per_token(config) / max(xla, pytorch)
    peaks = f"{xla / 1e9:.0f} GFLOP/s in XLA and {pytorch / 1e9:.0f} in PyTorch"
    return [*harness.table(results, "fp32"), f"The best matmul runs at {peaks}. MFU against the higher: {mfu:.1%}."]


def hybrid(settings, changes, rounds):
    lines = []
    for length in 512, 4096:
        shared = [*settings.split(), *HYBRID, *COMMON, f"data.seq_len={length}"]
        field = [contenders.ours(shared + changes, "dp=1"), contenders.pytorch("transformers, eager")]
        lines += [
            f"One row of {length:,}:",
            *harness.table(harness.race(configured(shared), field, rounds), "fp32"),
            "",
        ]
    return lines


def in_bf16(changes, rounds):
    shared = [*SMALL, "train.global_batch=8", "data.seq_len=256", "train.precision=bf16"]
    in_fp32 = contenders.ours([*shared, *changes, "train.precision=fp32"], "dp=1")
    in_fp32.name = "jaxtrain in fp32"
    field = [contenders.ours(shared + changes, "dp=1"), contenders.pytorch("transformers, autocast"), in_fp32]
    return harness.table(harness.race(configured(shared), field, rounds), "bf16")


def two_processes(parallel, zero, changes, rounds):
    shared = [*SMALL, f"parallel.zero={zero}"]
    field = [
        contenders.ours(shared + changes, "dp=2", processes=2),
        contenders.pytorch(f"transformers, {parallel.upper()}", processes=2, parallel=parallel),
    ]
    return harness.table(harness.race(configured(shared, "dp=2"), field, rounds), "fp32")


def eight_devices(mesh, layout, changes, rounds):
    shared = [*SMALL, *layout.split()]
    config = configured(shared, mesh)
    field = [contenders.ours(shared + changes, mesh), contenders.maxtext(config)]
    return harness.table(harness.race(config, field, rounds), "fp32")


def time_to_first_step(changes, rounds):
    return first_step.table(configured(SMALL), SMALL + changes, max(rounds // 3, 1))


def one_gpu(preset, changes, rounds):
    shared = [f"model.preset={preset}", *COMMON, "train.global_batch=32", "train.micro_batch=2"]
    config = configured(shared)
    field = [contenders.ours(shared + changes, "dp=1")]
    field[0].environment["CUDA_VISIBLE_DEVICES"] = gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if preset == "llama3-1b":
        field.append(contenders.pytorch("transformers, torch.compile, flash attention", "gpu", compile=True))
        field[1].environment["CUDA_VISIBLE_DEVICES"] = gpu
    results = harness.race(config, field, rounds, "gpu")
    lines, ours = harness.table(results, "bf16"), results[0]
    cluster = planner.cluster_for_device(kind := ours.facts["device_kind"])
    if peak := cluster and cluster.peak_flops("bf16"):
        lines.append(f"MFU on the {kind}: {ours.rate * flops_per_token(config) / peak:.1%}.")
    if preset == "playbook-1b":
        ratio = ours.rate / NANOTRON_TOKENS_PER_S
        lines.append(
            f"{ratio:.2f} times the {NANOTRON_TOKENS_PER_S:,} tokens/s a GPU that nanotron reached on 8 H100s."
        )
    return lines


def comparison(title, function, *arguments):
    return title, functools.partial(function, *arguments)


ON_CPU = {
    "short": comparison("One device, 8 sequences of 256", one_device, 8, 256),
    "long": comparison("One device, 1 sequence of 2,048", one_device, 1, 2048),
    "qwen3.5": comparison("One device, Qwen3.5", hybrid, QWEN35),
    "mamba2": comparison("One device, Granite with Mamba-2", hybrid, MAMBA2),
    "bf16": comparison("One device, bf16", in_bf16),
    "ddp": comparison("Two processes, data parallel", two_processes, "ddp", 0),
    "fsdp": comparison("Two processes, ZeRO-3", two_processes, "fsdp2", 3),
    "dp": comparison("8 devices, dp=8", eight_devices, "dp=8", "parallel.zero=0"),
    "zero3": comparison("8 devices, dp=8, ZeRO-3", eight_devices, "dp=8", "parallel.zero=3"),
    "tp": comparison("8 devices, dp=2,tp=4", eight_devices, "dp=2,tp=4", "parallel.zero=0"),
    "pp": comparison("8 devices, dp=4,pp=2", eight_devices, "dp=4,pp=2", "parallel.zero=0 train.micro_batch=1"),
    "first-step": comparison("Time to the first step", time_to_first_step),
}
COMPARISONS = ON_CPU | {
    "gpu-llama": comparison("One GPU, llama3-1b, 32 sequences of 4,096", one_gpu, "llama3-1b"),
    "gpu-playbook": comparison("One GPU, playbook-1b, 32 sequences of 4,096", one_gpu, "playbook-1b"),
}


def main(argv=None):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.peers", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", metavar="NAME | KEY=VALUE", help=", ".join(COMPARISONS))
    parser.add_argument("--rounds", type=int, default=7, help="timed turns for each trainer (7)")
    args = parser.parse_intermixed_args(argv)
    changes, names = [word for word in args.words if "=" in word], [word for word in args.words if "=" not in word]
    for name in set(names) - COMPARISONS.keys():
        parser.error(f"{name} is not a comparison. {suggest(name, COMPARISONS)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1.")
    failed = False
    for name in names or ON_CPU:
        title, run = COMPARISONS[name]
        print(f"### {title}\n", flush=True)
        try:
            print(*run(changes, args.rounds), "", sep="\n", flush=True)
        except (harness.BenchmarkError, InputError) as error:
            print(f"Not measured: {error}\n", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
