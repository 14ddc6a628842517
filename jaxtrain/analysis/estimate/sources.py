"""Finds the line of the model that an instruction came from."""

from pathlib import PurePath

from jaxtrain.analysis.hlo import Instruction, Module, StackFrame
from jaxtrain.tracing.sources import PACKAGE

MODEL_PACKAGES = ("model", "families")
# Helpers that everything calls, so that a line in them says nothing.
PLUMBING = ("tracing/loops.py", "tracing/saving.py", "parallel/collectives.py", "kernels/matmul.py")


def source_line(module: Module, op: Instruction) -> str:
    """Work that no model states, such as the optimizer's, gets its line in jaxtrain."""
    frames = next(filter(None, map(module.frames, [op, *reversed(module.body(op))])), [])
    own = [index for index, frame in enumerate(frames) if _in_jaxtrain(frame)]
    # The user's script that called jaxtrain is left out. A user's file that jaxtrain called is part of the model.
    frames = [frame for frame in frames[: own[-1] + 1 if own else None] if not _in_a_library(frame)]
    model = (frame for frame in frames if (_in_jaxtrain(frame) or "model").partition("/")[0] in MODEL_PACKAGES)
    telling = (frame for frame in frames if _in_jaxtrain(frame) not in PLUMBING)
    frame = next(model, None) or next(telling, None)
    return f"{_in_jaxtrain(frame) or PurePath(frame.file).name}:{frame.line}" if frame else "the compiler"


def _in_jaxtrain(frame: StackFrame) -> str:
    """The frame's file, relative to the package; empty if it is outside."""
    file = PurePath(frame.file)
    return file.relative_to(PACKAGE).as_posix() if file.is_relative_to(PACKAGE) else ""


def _in_a_library(frame: StackFrame) -> bool:
    return not _in_jaxtrain(frame) and any(part.endswith("-packages") for part in PurePath(frame.file).parts)
