"""The time that one kernel takes."""

import math
import re
from typing import NamedTuple

from jaxtrain.analysis.estimate import tally
from jaxtrain.analysis.estimate.memory_traffic import moved_bytes
from jaxtrain.analysis.estimate.tally import CannotPrice
from jaxtrain.analysis.hlo import Array, Instruction, Module, numbers
from jaxtrain.planner.hardware.kernel_rates import KernelRates
from jaxtrain.planner.hardware.rates import (
    attention_tflops,
    grouped_share,
    multiplied_width,
    speed_over_bf16,
    tile_fill,
)

# These only name a buffer, or order other instructions.
FREE = frozenset(
    """parameter constant tuple get-tuple-element bitcast opt-barrier after-all add-dependency partition-id
    replica-id""".split()  # noqa: SIM905
)
FREE_CALLS = ("AllocateBuffer", "CreateBuffer", "Pin", "Unpin")
# These do so little arithmetic for each byte that memory bandwidth limits them.
MEMORY_BOUND = frozenset(
    """abs acos acosh add and asin asinh atan2 atanh bitcast-convert broadcast cbrt ceil clamp compare complex
    concatenate convert copy cosh cosine count-leading-zeros divide dynamic-slice dynamic-update-slice erf exponential
    exponential-minus-one floor gather imag iota is-finite log log-plus-one logistic map maximum minimum multiply negate
    not or pad popcnt power real reduce reduce-precision reduce-window remainder reshape reverse round-nearest-afz
    round-nearest-even rsqrt scan scatter select shift-left shift-right-arithmetic shift-right-logical sign sine sinh
    slice sort sqrt subtract tan tanh transpose xor""".split()  # noqa: SIM905
)
TELLING = (
    *("sort", "scatter", "gather", "reduce", "exponential", "sqrt", "transpose", "dynamic-update-slice", "multiply"),
    *("add", "concatenate", "select", "convert", "dynamic-slice", "copy", "broadcast"),
)
# Library calls that pass over their data a few times, in a few kernels.
SORTS = re.compile(r"cub|topk", re.IGNORECASE)
SORT_PASSES, SORT_KERNELS = 3, 4
# Pallas's backward is two kernels, which do three and four matmuls, since both recompute the scores.
ATTENTION_SHARES = {"forward": 1, "backward": 1, "query_gradient": 3 / 7, "key_gradients": 4 / 7}


class Price(NamedTuple):
    part: str
    what: str
    seconds: float
    flops: float = 0
    other_traffic_bytes: float = 0
    skew_seconds: float = 0
    """The extra time on the rank whose experts get the most rows."""


class KernelPrices:
    """`busiest` is the rows of the `ep` rank that gets the most, over the even share."""

    def __init__(self, module: Module, rates: KernelRates, busiest: float) -> None:
        self._module, self._rates, self._busiest = module, rates, busiest
        self._launch = rates.kernel_us * 1e-6

    def of(self, op: Instruction) -> Price | None:
        """None where no kernel runs."""
        work = [each for each in self._module.body(op) or [op] if each.opcode not in FREE]
        work = [each for each in work if each.target not in FREE_CALLS]
        heavy = [self._heavy(each) for each in work if each.opcode not in MEMORY_BOUND]
        if prices := [price for price in heavy if price]:
            return Price(*prices[0][:2], *map(sum, list(zip(*prices, strict=True))[2:]))
        if not work:
            return None
        moved = moved_bytes(self._module, op)
        largest = max(op.results, key=lambda array: array.bytes)
        what = f"{self._summary(work, largest)} → {largest}"
        return Price(
            tally.OTHER_KERNELS, what, self._rates.memory_seconds(moved) + self._launch, other_traffic_bytes=moved
        )

    def _summary(self, work: list[Instruction], largest: Array) -> str:
        """Names a fusion by its main operations. Those on scalars only compute indices, and are left out."""
        large = {each.opcode for each in work if math.prod(largest.shape) == 1 or any(x.shape for x in each.results)}
        telling = [opcode for opcode in TELLING if opcode in large]
        return ", ".join(telling[:3] or sorted(large)[:1])

    def _heavy(self, op: Instruction) -> Price | None:
        name = op.find(r'\b(?:kernel_)?name = "(.*?)"') or op.target
        if op.opcode == "fusion":
            return self.of(op)
        if op.opcode == "dot" or op.target.startswith("__cublas"):
            return self._matmul(op)
        if op.opcode == "custom-call":
            if kind := re.search(rf"attention_({'|'.join(ATTENTION_SHARES)})$", name):
                return self._attention(op, kind[1], "cudnn" if "cudnn" in name else "pallas")
            if "mosaic" in op.target and "grouped_matmul" in name + op.scope:
                return self._grouped_matmul(op)
            if name.startswith("recurrence_"):
                seconds = self._rates.memory_seconds(op.bytes + sum(it.bytes for it in self._module.operands(op)))
                what = f"{name.replace('_', ' ')} → {op.results[0]}"
                return Price(tally.RECURRENCES, what, seconds / self._rates.recurrence_share + self._launch)
            if SORTS.search(op.target):
                moved = SORT_PASSES * op.bytes
                seconds = self._rates.memory_seconds(moved) + SORT_KERNELS * self._launch
                return Price(tally.OTHER_KERNELS, f"sort → {op.results[0]}", seconds, other_traffic_bytes=moved)
        raise CannotPrice(op, f"the {op.opcode} {name}".strip())

    def _matmul(self, op: Instruction) -> Price:
        (left, right, *_), out = self._module.operands(op), op.results[0]
        summed, batch = (_dimensions(op, f"lhs_{kind}") for kind in ("contracting", "batch"))
        k, batches = (math.prod(left.shape[index] for index in indices) for indices in (summed, batch))
        m, n = (math.prod(array.shape) // max(k * batches, 1) for array in (left, right))
        adds = float(op.find(r'"beta":([\d.]+)') or 0) != 0
        flops, moved = 2 * batches * m * n * k, left.bytes + right.bytes + out.bytes * (1 + adds)
        if left.dtype == "f32" and _is_exact(op):
            tflops = self._rates.exact_matmul_tflops
        else:
            tflops = self._rates.matmul_tflops * self._speed_up(op, left) * float(tile_fill(self._rates, batches, m, n))
        what = (
            f"{left.dtype} matmul {f'{batches} × ' * (batches > 1)}{m} × {k} × {n} {'+=' if adds else '→'} {out.dtype}"
        )
        return Price(tally.MATMULS, what, self._seconds(flops, tflops, moved), flops)

    def _speed_up(self, op: Instruction, operand: Array) -> float:
        if operand.dtype.startswith("f8"):
            return self._rates.fp8_speed_up * (self._rates.fp8_gradient_share if _is_exact(op) else 1)
        if operand.dtype not in ("bf16", "f16", "f32"):
            raise CannotPrice(op, f"a matmul of {operand.dtype}")
        return float(speed_over_bf16(4 if operand.dtype == "f32" else 2))

    def _attention(self, op: Instruction, kind: str, kernel: str) -> Price:
        arrays = [array for array in self._module.operands(op) if len(array.shape) == 4]
        rows, length, heads, width = max((array.shape for array in arrays), key=math.prod)
        value_width = min(array.shape[3] for array in arrays)
        pairs = op.label("pairs") or length**2 / 2
        widths = multiplied_width(kind == "forward", width, value_width)
        flops = 2 * rows * heads * pairs * widths * ATTENTION_SHARES[kind]
        rate = attention_tflops(self._rates, kernel, kind == "forward", width, pairs / length)
        tflops = float(rate) * self._speed_up(op, arrays[0])
        what = f"{kernel} attention {kind.replace('_', ' ')} {rows} × {length} × {heads} × {width}"
        return Price(tally.ATTENTION, what, self._seconds(flops, tflops, 0), flops)

    def _grouped_matmul(self, op: Instruction) -> Price:
        """A grouped matmul's buffers are padded, so the number of rows that it multiplies comes from a label."""
        operands, rows = self._module.operands(op), op.label("rows")
        arrays = [array for array in (*operands, op.results[0]) if array.dtype[0] in "bf"]
        matrices = max((array for array in arrays if len(array.shape) == 3), key=lambda x: x.bytes, default=None)
        if rows is None or matrices is None:
            raise CannotPrice(op, "a grouped matmul that does not say how many rows it multiplies")
        widths, first = list(matrices.shape), arrays[0]
        widths.remove(groups := int(op.label("groups") or widths[0]))
        k, n = widths
        # A weight's gradient has the experts' matrices as its result, and is priced like its forward matmul.
        columns = n if op.results[0] == matrices else op.results[0].shape[-1]
        share = grouped_share(rows / groups, k * n // columns, columns)
        speed_up = self._rates.grouped_fp8_speed_up if first.dtype.startswith("f8") else 1
        tflops = self._rates.grouped_matmul_tflops * float(share) * speed_up
        row_bytes = (k + n) * first.bytes / math.prod(first.shape)

        def seconds(rows: float) -> float:
            return self._seconds(2 * rows * k * n, tflops, matrices.bytes + rows * row_bytes)

        what = f"{first.dtype} grouped matmul {rows:.0f} × {k} × {n}, {groups} experts"
        extra = seconds(rows * self._busiest) - seconds(rows)
        return Price(tally.GROUPED_MATMULS, what, seconds(rows), 2 * rows * k * n, skew_seconds=extra)

    def _seconds(self, flops: float, tflops: float, moved: float) -> float:
        return float(self._rates.matmul_seconds(flops, tflops, moved)) + self._launch


def _is_exact(op: Instruction) -> bool:
    return "highest" in op.attributes.lower()


def _dimensions(op: Instruction, name: str) -> list[int]:
    """As cuBLAS's calls list them, or as a `dot` does."""
    return numbers(op.find(rf'"{name}_dimensions":\[(.*?)\]') or op.find(rf"{name}_dims=\{{(.*?)\}}") or "")
