"""Whether a model and a batch can be laid out on a mesh. Each error names a value that works."""

import itertools
import math
from collections.abc import Callable

from jaxtrain import schedules
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.settings.run import Config

MOST_DEVICES, MOST_STAGES = 1 << 20, 1 << 10
# The step counts its tokens in int32.
MOST_TOKENS_A_STEP = 2**31 - 1
# The schedule's table has an entry for each micro-batch in each chunk of each stage.
MOST_TURNS = 1 << 20


def resolve(config: Config, devices: int | None = None) -> Config:
    """The checked config on `devices` devices; by default, on as few as its mesh names."""
    config = config.replace(mesh=config.mesh.filled(devices or config.mesh.devices))
    check_layout(config)
    return config


def check_layout(config: Config) -> None:
    from jaxtrain.config.one_rule import check_one_rule  # It imports JAX, which `--help` does without.

    _check_divides(config)
    check_one_rule(config, _divides)


def _divides(config: Config) -> bool:
    try:
        _check_divides(config)
    except InputError:
        return False
    return True


def _check_divides(config: Config) -> None:
    for check in (
        _check_mesh,
        _check_tensor,
        _check_context,
        _check_sequence,
        _check_experts,
        _check_zero,
        _check_tables,
    ):
        check(config)
    schedules.check(config.parallel.schedule, config.mesh.pp, config.parallel.chunks)
    for rows in sorted(config.data.batch_sizes(config.train.global_batch)):
        _check_batch(config, rows)


def _nearest(value: int, works: Callable[[int], bool]) -> int:
    """The nearest positive number that works, the smaller on a tie."""
    candidates = (value + sign * distance for distance in itertools.count(1) for sign in (-1, 1))
    return next(candidate for candidate in candidates if candidate >= 1 and works(candidate))


def _check_mesh(config: Config) -> None:
    if (devices := config.mesh.devices) > MOST_DEVICES:
        raise InputError(
            f"mesh {config.mesh} has {devices:,} devices, and the limit is {MOST_DEVICES:,}. dp=8 would work."
        )
    if config.mesh.pp > MOST_STAGES:
        raise InputError(f"pp={config.mesh.pp} is over the limit of {MOST_STAGES:,} stages. pp=4 would work.")


def _check_tensor(config: Config) -> None:
    from jaxtrain.parallel.layout import axes_split_by_tp
    from jaxtrain.parallel.one_rule.mixing import key_value_widths

    model, tp, blueprint = config.model, config.mesh.tp, blueprint_of(config.model, config.tuning)

    def problem(ranks: int) -> str | None:
        if model.heads % ranks:
            return f"does not divide model.heads={model.heads}"
        if model.kv_heads % ranks and ranks % model.kv_heads:
            return f"is neither a divisor nor a multiple of model.kv_heads={model.kv_heads}"
        for name, axis, size in axes_split_by_tp(blueprint):
            if size % ranks:
                what = f"model.mlp={size}" if size == model.mlp else f"the {size} entries along {name}'s axis {axis}"
                return f"does not divide {what}"
        for name, size in key_value_widths(blueprint).items():
            if size % min(ranks, model.kv_heads):
                return f"does not divide the {size} entries along {name}'s axis kv_heads"
        return None

    if cause := problem(tp):
        works = _nearest(min(tp, model.heads + 1), lambda ranks: not problem(ranks))
        raise InputError(f"tp={tp} {cause}. tp={works} would work.")


def _check_context(config: Config) -> None:
    cp, heads = config.mesh.cp, config.model.heads // config.mesh.tp
    if config.parallel.context == "ulysses" and heads % cp:
        raise InputError(
            f"parallel.context=ulysses splits each rank's {heads} heads (model.heads / tp) over cp={cp}, which does "
            f"not divide them. cp={_nearest(cp, lambda ranks: heads % ranks == 0)} or parallel.context=ring would work."
        )


def _check_sequence(config: Config) -> None:
    mesh, length = config.mesh, config.data.seq_len
    # Zig-zag placement gives each cp rank two pieces.
    pieces = mesh.cp * math.lcm(mesh.tp, 2) if mesh.cp > 1 else mesh.tp
    if length % pieces:
        raise InputError(
            f"data.seq_len={length} cannot be cut into the {pieces} equal pieces that mesh {mesh} needs. "
            f"data.seq_len={math.ceil(length / pieces) * pieces} would work."
        )


def _check_experts(config: Config) -> None:
    experts, ep = config.model.experts, config.mesh.ep
    if ep > 1 and not experts:
        raise InputError(
            f"ep={ep} splits experts, but model.experts=0. Use dp={config.mesh.batch_ranks} in its place, "
            f"or set model.experts={2 * ep}."
        )
    if experts % ep:
        works = _nearest(ep, lambda ranks: experts % ranks == 0)
        raise InputError(f"ep={ep} does not divide model.experts={experts}. ep={works} would work.")


def _check_zero(config: Config) -> None:
    group, dp = config.parallel.zero_group, config.mesh.dp
    if group and config.parallel.zero == 0:
        raise InputError("parallel.zero_group has no effect with parallel.zero=0. parallel.zero=1 would work.")
    if group and dp % group:
        works = _nearest(min(group, dp + 1), lambda size: dp % size == 0)
        raise InputError(
            f"parallel.zero_group={group} does not divide dp={dp}. parallel.zero_group={works} would work."
        )


def _check_tables(config: Config) -> None:
    if config.ends.embedding != config.ends.head and blueprint_of(config.model, config.tuning).is_tied:
        raise InputError(
            "parallel.tables=first needs a head of its own, and this model's is tied to its embedding. "
            "parallel.tables=ends or split would work."
        )


def _check_batch(config: Config, rows: int) -> None:
    ranks, micro_batch = config.mesh.batch_ranks, config.train.micro_batch
    key = "train.global_batch" if rows == config.train.global_batch else "the scheduled global_batch"
    if (works := config.padded_rows(rows)) > rows and not config.train.pad_batch:
        split = f"{ranks} data-parallel ranks (dp × ep)" + (
            f" × train.micro_batch={micro_batch}" if micro_batch else ""
        )
        raise InputError(
            f"{key}={rows} is not a multiple of {split}. {key}={works} would work. "
            "So would train.pad_batch=true, which keeps the batch."
        )
    most_rows, most_passes = MOST_TOKENS_A_STEP // config.data.seq_len, MOST_TURNS // (config.mesh.pp * config.chunks)
    passes = config.micro_batches_for(rows)
    if rows > most_rows or passes > most_passes:
        per_pass = config.padded_rows(1)
        works = per_pass * min(most_rows // per_pass, most_passes)
        size = f"{passes:,} micro-batches a step, and the limit here is {most_passes:,}"
        if rows > most_rows:
            size = f"{rows * config.data.seq_len:,} tokens a step, and the limit is {MOST_TOKENS_A_STEP:,}"
        advice = f"{key}={works}" if works else f"data.seq_len={1 << (MOST_TOKENS_A_STEP // rows).bit_length() - 1}"
        raise InputError(f"{key}={rows} makes {size}. {advice} would work.")
