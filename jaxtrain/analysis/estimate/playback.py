"""Simulates a compiled program: one stream of kernels, and streams of collectives and copies that overlap with it."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from jaxtrain.analysis.estimate import tally
from jaxtrain.analysis.estimate.kernel_prices import FREE, KernelPrices
from jaxtrain.analysis.estimate.routing import Routing
from jaxtrain.analysis.estimate.sources import source_line
from jaxtrain.analysis.estimate.stages import Stages
from jaxtrain.analysis.estimate.tally import CannotPrice, Operation, TimeSheet
from jaxtrain.analysis.estimate.transfer_prices import COLLECTIVES, PricedTransfer, price_transfer
from jaxtrain.analysis.gpu_schedule import GpuProgram, kind_of
from jaxtrain.analysis.hlo import Instruction
from jaxtrain.planner import Cluster

COMPUTE_BOUND = (tally.MATMULS, tally.GROUPED_MATMULS, tally.ATTENTION)


@dataclasses.dataclass(eq=False)
class _Work:
    """A kernel or a whole loop."""

    cost: TimeSheet
    action: str | None = None
    """Set if it is one of the pipeline's actions, which some stages skip in some ticks."""
    needs_all_stages: bool = False

    @functools.cached_property
    def seconds(self) -> float:
        return self.cost.seconds

    @functools.cached_property
    def communicates(self) -> bool:
        return any(link.axes for link in self.cost.transfer_seconds)


@dataclasses.dataclass(eq=False)
class _Start:
    transfer: PricedTransfer
    operation: Operation
    peers: np.ndarray | None
    """[stage, stage]: for a transfer over `pp`, the stages that each stage must wait for before it begins."""


@dataclasses.dataclass(eq=False)
class _End:
    start: _Start


_Event = _Work | _Start | _End


class Playback:
    """Where the stages of a pipeline differ, a tally holds their mean."""

    def __init__(self, schedule: GpuProgram, cluster: Cluster, routing: Routing, stages: Stages | None) -> None:
        self._schedule, self._cluster, self._rates = schedule, cluster, cluster.kernel_rates
        self._routing, self._stages = routing, stages
        self._prices = KernelPrices(schedule, self._rates, routing.busiest)
        self.play = functools.cache(lambda name: self._run(self._events(name), [{}], 1))
        """One run of a computation, by its name."""

    def _run(self, events: list[_Event], ticks: Iterable[Mapping[str, np.ndarray]], stages: int) -> TimeSheet:
        """Each stage has a clock of its own. A tick gives, for each action, how much of it each stage runs."""
        now, total = np.zeros(stages), TimeSheet()
        lane_is_free: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(stages))
        runs: dict[_Work, float] = collections.defaultdict(float)
        # For each transfer in flight: when it ends, and how long the stages have already waited for it.
        ends: dict[_Start, np.ndarray] = {}
        waited: dict[_Start, np.ndarray] = {}

        def wait_for_all_stages() -> np.ndarray:
            total.parts[tally.IDLING] += now.max() - now.mean()
            return np.full(stages, now.max())

        for tick, event in itertools.product(ticks, events):
            if isinstance(event, _Work):
                amounts = tick[event.action] if event.action else np.ones(1)
                if event.needs_all_stages and amounts.any():
                    now = wait_for_all_stages()
                # All collectives share one stream, so a loop that has any must wait for those in flight.
                for start in (it for it in ends if event.communicates and it.transfer.lane == COLLECTIVES):
                    wait = np.maximum(ends[start] - now, 0) * (amounts > 0)
                    now, waited[start] = now + wait, waited[start] + wait
                now = now + amounts * event.seconds
                runs[event] += amounts.mean()
            elif isinstance(event, _Start):
                begins = np.maximum(now, lane_is_free[event.transfer.lane])
                if event.peers is not None:
                    begins = (event.peers * begins).max(1)
                ends[event] = lane_is_free[event.transfer.lane] = begins + event.transfer.seconds
                waited[event] = np.zeros(stages)
            else:
                earlier, rest = waited.pop(event.start), np.maximum(ends.pop(event.start) - now, 0)
                now = now + self._wait(total, event.start, earlier + rest) - earlier
        wait_for_all_stages()
        for work, times in runs.items():
            total.add(work.cost, times)
        return total

    def _wait(self, total: TimeSheet, start: _Start, waits: np.ndarray) -> np.ndarray:
        """Records the exposed part of a transfer. Returns the time that each stage loses."""
        transfer = start.transfer
        waits = np.maximum(waits, (1 - transfer.most_hidden) * transfer.seconds)
        exposed = waits if start.peers is None else np.minimum(waits, transfer.seconds)
        slowing = self._rates.overlap_slowdown if transfer.lane == COLLECTIVES else 0
        slowed, shown = slowing * np.maximum(transfer.seconds - waits, 0), exposed.mean()
        skew = min(shown, transfer.skew_seconds)
        total.spend(transfer.part, shown - skew, start.operation).spend(tally.SKEW, skew, start.operation, calls=0)
        total.parts[tally.IDLING] += waits.mean() - shown
        total.parts[tally.SLOWED] += slowed.mean()
        total.transfer_seconds[transfer.link] += transfer.seconds
        total.exposed_seconds[transfer.link] += min(shown, transfer.seconds)
        return waits + slowed

    def _events(self, name: str, stages: Stages | None = None) -> list[_Event]:
        """`stages` is given for the body of a pipeline's loop over ticks."""
        events: list[_Event] = []
        started: dict[str, int] = {}
        for op in self._schedule.computations[name]:
            if op.opcode.endswith("-done"):
                if op.operands[0] in started:
                    self._finish(events, started[op.operands[0]])
            elif op.opcode in ("while", "call", "conditional"):
                events += self._control_flow(op, stages)
            elif op.opcode not in FREE and (event := self._event(op, stages)):
                events.append(event)
                if op.opcode.endswith("-start") and not any(map(_is_blocking, self._schedule.within(op))):
                    started[op.name] = len(events) - 1
                elif isinstance(event, _Start):
                    events.append(_End(event))
        return events

    def _finish(self, events: list[_Event], index: int) -> None:
        """Ends the asynchronous event at `index`."""
        event = events[index]
        if isinstance(event, _Start):
            events.append(_End(event))
        elif isinstance(event, _Work) and (seconds := event.cost.parts.get(tally.OTHER_KERNELS)):
            # A copy is memory-bound and a matmul compute-bound, so they overlap.
            during = [each.cost.parts for each in events[index + 1 :] if isinstance(each, _Work)]
            cover = sum(parts.get(part, 0) for parts in during for part in COMPUTE_BOUND)
            hidden = min(self._rates.hidden_copy_share * seconds, cover)
            event.cost.spend(tally.OTHER_KERNELS, -hidden, next(iter(event.cost.calls_by_operation)), calls=0)

    def _event(self, op: Instruction, stages: Stages | None) -> _Work | _Start | None:
        work, source = self._unwrapped(op), source_line(self._schedule, op)
        if transfer := price_transfer(self._schedule, work, self._cluster, self._routing.busiest):
            peers = stages.peers(self._schedule, work) if stages and "pp" in transfer.link.axes else None
            return _Start(transfer, Operation(source, transfer.what), peers)
        if (price := self._prices.of(work)) is None:
            return None
        cost, operation = TimeSheet(), Operation(source, price.what)
        cost.spend(price.part, price.seconds, operation).spend(tally.SKEW, price.skew_seconds, operation, calls=0)
        cost.counts.update(kernels=1, flops=price.flops, other_traffic_bytes=price.other_traffic_bytes)
        return _Work(cost)

    def _unwrapped(self, op: Instruction) -> Instruction:
        """The instruction that does the work: the collective inside a wrapper, or what an asynchronous start runs."""
        if collective := next(filter(kind_of, self._schedule.within(op)), None):
            return collective
        if not op.opcode.endswith("-start"):
            return op
        if 'async_execution_thread="host"' in op.attributes:
            raise CannotPrice(op, "a computation on the host")
        if op.opcode == "async-start":
            return next(each for each in self._schedule.body(op) if each.is_root)
        done = next(each for each in self._schedule.instructions.values() if each.operands[:1] == [op.name])
        return dataclasses.replace(op, opcode=op.opcode.removesuffix("-start"), results=done.results)

    def _control_flow(self, op: Instruction, stages: Stages | None) -> list[_Work]:
        names = op.called("body|to_apply|branch_computations")
        if self._stages and self._stages.is_tick_loop(self._schedule, op):
            return [_Work(self._run(self._events(names[0], self._stages), self._stages.ticks, self._stages.count))]
        trips, syncs = self._trips_and_syncs(op)
        operation = Operation(source_line(self._schedule, op), "the host reads a condition")
        work = _Work(TimeSheet(), stages.action_of(self._schedule, op) if stages else None)
        for name in names if trips else ():
            work.cost.add(self.play(name), (1 if work.action else trips) / len(names))
        work.cost.parts[tally.SKEW] += work.cost.seconds * self._routing.further_share(self._schedule, op)
        work.needs_all_stages = bool(stages) and any("pp" in link.axes for link in work.cost.transfer_seconds)
        return [
            _Work(TimeSheet().spend(tally.HOST_SYNCS, syncs * self._rates.host_sync_us * 1e-6, operation, syncs)),
            work,
        ]

    def _trips_and_syncs(self, op: Instruction) -> tuple[float, float]:
        """How often the body runs, and how often the host waits for the GPU to read a condition."""
        if op.opcode != "while":
            return 1, int(op.opcode == "conditional")
        if op.known_trips is not None:
            return op.known_trips, 0
        if op.expected_trips is None:
            raise CannotPrice(op, "a loop of unknown length")
        trips = op.expected_trips or self._routing.further_rounds(self._schedule, op)
        return trips, trips + 1


def _is_blocking(op: Instruction) -> bool:
    return '"is_sync":true' in op.attributes
