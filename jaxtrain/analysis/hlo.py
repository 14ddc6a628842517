"""Parses the text of a compiled program into computations, instructions and the source lines that they came from."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxtrain.tracing.loops import expected_trips

ENTRY = "ENTRY"
_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{(?:, \w+=.*)?$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\](\{[^}]*\})?")
_SOURCE_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    on_host: bool

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class StackFrame(NamedTuple):
    file: str
    function: str
    line: int


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    results: tuple[Array, ...]
    opcode: str
    operands: list[str]
    attributes: str
    is_root: bool

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    @property
    def scope(self) -> str:
        """JAX's name for it, which holds the `jax.named_scope`s around it."""
        return self.find(r'op_name="(.*?)"') or ""

    @property
    def target(self) -> str:
        return self.find(r'custom_call_target="(.*?)"') or ""

    @property
    def known_trips(self) -> int | None:
        known = self.find(r'"known_trip_count":\{"n":"(\d+)"')
        return None if known is None else int(known)

    @property
    def expected_trips(self) -> float | None:
        """The expected length of a loop whose length is known only at run time, from the label of `tracing.loops`."""
        label = re.search(r"(trips_[\d.]+)\)*/while$", self.scope)
        return expected_trips(label[1]) if label else None

    def find(self, pattern: str) -> str | None:
        found = re.search(pattern, self.attributes)
        return found[1] if found else None

    def label(self, name: str) -> float | None:
        """The number in the innermost `jax.named_scope(f"{name}_{number}")` around it."""
        labels = re.findall(rf"\b{name}_(\d+(?:\.\d+)?)\b", self.scope)
        return float(labels[-1]) if labels else None

    def called(self, keys: str) -> list[str]:
        return re.findall(r"%([^\s,}]+)", self.find(rf"\b(?:{keys})=(%[^\s,]+|\{{.*?\}})") or "")

    def first_group(self, devices: int) -> list[int]:
        """The devices of a collective's first group. XLA prints groups as lists, as a range, or as a mesh's axes."""
        if listed := self.find(r"(?:replica_groups|source_target_pairs)=\{\{(.*?)\}"):
            return numbers(listed)
        order = np.arange(devices)
        if moved := re.search(r"\[([\d,]+)\]T\(([\d,]+)\)", self.attributes):
            order = order.reshape(numbers(moved[1])).transpose(numbers(moved[2])).ravel()
        if ranged := self.find(r"replica_groups=\[\d+,(\d+)\]<="):
            return order[: int(ranged)].tolist()
        if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", self.attributes):
            sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
            members = tuple(slice(None) if f"'{name}'" in mesh[2] else 0 for name in sizes)
            return np.ravel(order.reshape(tuple(sizes.values()))[members]).tolist()
        return order.tolist()

    def pairs(self) -> list[list[int]]:
        """The senders and receivers of a `collective-permute`."""
        return np.reshape(numbers(self.find(r"source_target_pairs=(\{.*?\}\})") or ""), (-1, 2)).tolist()


class Module:
    """The instructions of a computation are in the order in which they run."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        self._tables: dict[str, dict[int, str]] = {name: {} for name in _SOURCE_TABLES}
        table: dict[int, str] = {}
        for line in text.splitlines():
            if line in self._tables:
                table = self._tables[line]
            elif line[:1].isdecimal():
                number, _, entry = line.partition(" ")
                table[int(number)] = entry.strip('"')
            elif header := _HEADER.match(line):
                body = self.computations[ENTRY if header[1] else header[2]] = []
            elif found := _INSTRUCTION.match(line):
                root, name, shape, opcode, operands, attributes = found.groups()
                names = re.findall(r"%([^\s,]+)", operands)
                body.append(Instruction(name, _arrays(shape), opcode, names, attributes, bool(root)))
        self.instructions = {op.name: op for body in self.computations.values() for op in body}
        self._frames_from = functools.cache(self._read_frames)

    def operands(self, op: Instruction) -> list[Array]:
        return [array for name in op.operands for array in self.instructions[name].results]

    def body(self, op: Instruction) -> list[Instruction]:
        """The instructions that a fusion, a call or a loop holds."""
        keys = "body|calls|branch_computations" + "|to_apply" * (op.opcode == "call")
        return [inner for name in op.called(keys) for inner in self.computations[name]]

    def within(self, op: Instruction) -> Iterator[Instruction]:
        """`op`, and all the instructions nested in it."""
        yield op
        for inner in self.body(op):
            yield from self.within(inner)

    def frames(self, op: Instruction) -> list[StackFrame]:
        """The Python calls that made it, innermost first."""
        return self._frames_from(int(op.find(r"stack_frame_id=(\d+)") or 0))

    def _read_frames(self, number: int) -> list[StackFrame]:
        files, functions, locations, stack = self._tables.values()
        if number not in stack:
            return []
        location, parent = numbers(stack[number])
        file, function, line = numbers(locations[location])[:3]
        # The first frame has no parent. Some versions of XLA print that as 1, and every parent too high by 1.
        return [StackFrame(files[file], functions[function], line), *self._frames_from(parent - numbers(stack[1])[1])]


def numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _arrays(text: str) -> tuple[Array, ...]:
    return tuple(
        Array(dtype, tuple(numbers(sizes)), math.prod(numbers(sizes)) * int(bits or 8) // 8, "S(5)" in layout)
        for dtype, bits, sizes, layout in _ARRAY.findall(text)
    )
