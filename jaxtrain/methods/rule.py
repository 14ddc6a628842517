"""The contests that a config has on its devices, and the method that usually wins each. No device is touched."""

import dataclasses
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple, NoReturn

from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.kernels import mxfp8
from jaxtrain.kernels.cudnn_sizes import BLACKWELL
from jaxtrain.methods import attention, experts, recurrences, unrolling
from jaxtrain.methods.lineup import Contest, Lineup, Method
from jaxtrain.parallel.overlap.costs import overlap_on_gpus

_NAMING_KEYS = "train.attention", "train.recurrence", "train.grouped_matmul", "train.scaled_matmul", "parallel.exchange"
_PORTABLE = "auto", "blockwise", "chunks", "loop", "bf16", "blocks", "two_level"


class Gpus(NamedTuple):
    """All that the rule knows of the hardware."""

    capability: float
    node_ranks: int | None = None
    """How many ranks of each `ep` group share a node; by default all. 1 where nodes differ in that."""


def contests_of(config: Config, gpus: Gpus | None, tokens: int = 0) -> list[Contest]:
    """For a resolved config, and a run of that many tokens. Other devices than GPUs have only the portable methods."""
    if gpus is None:
        for key in _NAMING_KEYS:
            if (name := attrgetter(key)(config)) not in _PORTABLE:
                refuse(key, name, "needs a GPU")
        return []
    contests = [attention.contest(attention.uses_of(config), gpus.capability, config.train.deterministic)]
    contests += recurrences.contests(config)
    if experts.matrix_widths(config):
        contests.append(experts.grouped_matmul_contest(config, gpus.capability))
        if config.mesh.ep > 1:
            contests.append(experts.exchange_contest(config, gpus.node_ranks or config.mesh.ep))
    if config.train.fp8_scaling == "mx":
        contests.append(_scaled_matmul_contest(gpus.capability))
    contests = [narrowed(contest, attrgetter(contest.key)(config)) for contest in contests]
    if config.mesh.tp * config.mesh.ep > 1:
        contests.append(_overlap_contest(config))
    return contests + unrolling.contests(config, tokens)


def narrowed(contest: Contest, name: str) -> Contest:
    """To the method that the user named, or under `auto` to those that can serve."""
    if name == "auto":
        return dataclasses.replace(contest, methods=[method for method in contest.methods if not method.limit])
    (named,) = (method for method in contest.methods if method.name == name)
    if named.limit:
        refuse(contest.key, name, named.limit)
    return dataclasses.replace(contest, methods=[named._replace(only_if_faster=False)], is_named=True, notices=())


def refuse(key: str, name: str, cause: str) -> NoReturn:
    works = "false" if key in ("parallel.tp_overlap", "train.unroll") else "auto"
    raise InputError(f"{key}={name} {cause}. {key}={works} would work.")


def lineup_of(contests: list[Contest], methods: Iterable[Method]) -> Lineup:
    """With one method for each contest."""
    built = {contest.field: method.build() for contest, method in zip(contests, methods, strict=True)}
    return Lineup(**built)


def usual_lineup(contests: list[Contest]) -> Lineup:
    return lineup_of(contests, (contest.usual[0] for contest in contests))


def _scaled_matmul_contest(capability: float) -> Contest:
    limit, twin = "needs a Blackwell GPU" if capability < BLACKWELL else None, Method("bf16", lambda: mxfp8.in_bf16)
    methods = [Method("cudnn", lambda: mxfp8.through_cudnn, limit), twin]
    notices = (f"MXFP8 {limit}. Its rounded values are multiplied in bf16, which is slower than bf16 itself.",) * bool(
        limit
    )
    return Contest("scaled_matmul", "train.scaled_matmul", methods, twin, notices=notices)


def _overlap_contest(config: Config) -> Contest:
    ways = {True: Method("on", lambda: True), "unsplit": Method("unsplit", lambda: "unsplit")}
    ways[False] = off = Method("off", lambda: False)
    usual = ways.pop(overlap_on_gpus(config))
    contest = Contest("tp_overlap", "parallel.tp_overlap", [usual, *ways.values()], off)
    return contest if contest.key in config.unset else narrowed(contest, usual.name)
