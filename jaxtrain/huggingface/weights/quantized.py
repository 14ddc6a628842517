"""Quantised tensors that read as fp32 ones. Only the region that is asked for is widened."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxtrain.errors import InputError

Region = tuple[slice, ...]
FP8, FLOATS = "F8_E4M3", ("F64", "F32", "F16", "BF16")
_FP8_SCALES, _FP4_BLOCKS, _FP4_SCALES = "_scale_inv", "_blocks", "_scales"
# In MXFP4, this many neighbours along the input share a power of two. Each is a sign and one of eight sizes.
_GROUP = 32
_FP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)


class Fp8File:
    """safetensors gives NumPy no 8-bit floats, so they are mapped from the places that its header states."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def _contents(self) -> tuple[dict[str, Any], np.ndarray]:
        mapped = np.memmap(self.path, np.uint8, "r")
        start = 8 + int.from_bytes(mapped[:8].tobytes(), "little")
        return json.loads(mapped[8:start].tobytes()), mapped[start:]

    def __getitem__(self, name: str) -> np.ndarray:
        header, data = self._contents
        return data[slice(*header[name]["data_offsets"])].view(ml_dtypes.float8_e4m3fn).reshape(header[name]["shape"])


@dataclasses.dataclass(frozen=True)
class _Widened:
    """It answers as a slice of safetensors does."""

    shape: tuple[int, ...]

    def get_shape(self) -> tuple[int, ...]:
        return self.shape

    def get_dtype(self) -> str:
        return "F32"

    def _whole(self, region: Region | slice) -> Region:
        region = region if isinstance(region, tuple) else (region,)
        return *region, *(slice(0, size) for size in self.shape[len(region) :])


@dataclasses.dataclass(frozen=True)
class _Fp8Blocks(_Widened):
    """Each block of the last two axes has a scale. The last blocks may be cut short."""

    file: Fp8File
    name: str
    scales: Any
    block: tuple[int, int]

    def __getitem__(self, region: Region | slice) -> np.ndarray:
        *outer, rows, columns = region = self._whole(region)
        down, across = (np.arange(p.start, p.stop) // n for p, n in zip((rows, columns), self.block, strict=True))
        scales = np.asarray(self.scales[:], np.float32)[tuple(outer)]
        return np.asarray(self.file[self.name][region], np.float32) * scales[..., down, :][..., across]


@dataclasses.dataclass(frozen=True)
class _Mxfp4(_Widened):
    """[expert, input, output], from bytes [expert, output, group, 16] that hold two values each, the low half first."""

    blocks: Any
    exponents: Any

    def __getitem__(self, region: Region | slice) -> np.ndarray:
        experts, inputs, outputs = self._whole(region)
        groups = slice(inputs.start // _GROUP, -(-inputs.stop // _GROUP))
        pairs, exponents = self.blocks[experts, outputs, groups], self.exponents[experts, outputs, groups]
        values = _FP4_VALUES[np.stack([pairs & 15, pairs >> 4], axis=-1)].reshape(*exponents.shape, _GROUP)
        values = np.ldexp(values, exponents[..., None].astype(np.int32) - 127).reshape(*exponents.shape[:2], -1)
        skipped = groups.start * _GROUP
        return values[..., inputs.start - skipped : inputs.stop - skipped].swapaxes(1, 2)


def widen(tensors: dict[str, Any], files: dict[str, Fp8File], block: tuple[int, int] | None) -> set[str]:
    """Puts one tensor in place of each quantised one and its scales. Returns the names of the forms that it met."""
    forms = set()
    for name, tensor in list(tensors.items()):
        shape = tuple(tensor.get_shape())
        if tensor.get_dtype() == FP8 and block and len(shape) > 1:
            counts = (-(-size // step) for size, step in zip(shape[-2:], block, strict=True))
            scales = _take_scales(tensors, name, name + _FP8_SCALES, (*shape[:-2], *counts), FLOATS)
            tensors[name] = _Fp8Blocks(shape, files[name], name, scales, block)
            forms.add("FP8")
        elif name.endswith(_FP4_BLOCKS) and tensor.get_dtype() == "U8" and shape[3:] == (_GROUP // 2,):
            plain = name.removesuffix(_FP4_BLOCKS)
            exponents = _take_scales(tensors, name, plain + _FP4_SCALES, shape[:3], ("U8",))
            tensors[plain] = _Mxfp4((shape[0], shape[2] * _GROUP, shape[1]), tensors.pop(name), exponents)
            forms.add("MXFP4")
    return forms


def _take_scales(tensors: dict[str, Any], of: str, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> Any:
    scales = tensors.pop(name, None)
    if scales is None or tuple(scales.get_shape()) != shape or scales.get_dtype() not in dtypes:
        found = "is missing" if scales is None else f"is {scales.get_dtype()} of shape {tuple(scales.get_shape())}"
        raise InputError(f"{of} needs scales of shape {shape}, but {name} {found}. Copy or download the model again.")
    return scales
