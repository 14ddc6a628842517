"""Reads a checkpoint's arrays: any region of one, or a whole tree onto a mesh."""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxtrain.checkpoints.folders import ARRAYS, FROZEN, Checkpoint
from jaxtrain.checkpoints.importing import first_weights
from jaxtrain.checkpoints.snapshot import is_random_key, key_of
from jaxtrain.errors import InputError, Unreachable
from jaxtrain.families.registry import blueprint_of
from jaxtrain.files.place import Place, cause_of, is_outage
from jaxtrain.model.adapted import A, B
from jaxtrain.model.token_rows import ROWS, put_rows, read_rows
from jaxtrain.settings.number_ranges import members
from jaxtrain.settings.separate_runs import keys_of_runs

if TYPE_CHECKING:
    from jaxtrain.step.program import StepProgram

_CACHE_BYTES = 256 << 20
# TensorStore takes a backslash for a slash and needs UTF-8, and Orbax takes `gs:/` for a bucket.
_MISREAD = re.compile(r"\\|gs:(?=/)|\.__lock(?=/)|[\ud800-\udfff]")


def check_folder_name(folder: Place) -> None:
    if isinstance(folder, Path) and (found := _MISREAD.search(f"{folder}/")):
        raise InputError(
            f"checkpoints cannot be kept under {str(folder)!a}, because TensorStore misreads the {found[0]!a} in that "
            "path. Rename the folder, or use another."
        )


def open_stored(folder: Place, keys: Iterable[str]) -> list[Any]:
    """A future of each array. TensorStore is Orbax's storage layer, and imports in a fraction of Orbax's time."""
    import tensorstore

    cache = {"cache_pool": {"total_bytes_limit": _CACHE_BYTES}}
    spec = {"driver": "zarr", "recheck_cached_data": False, "fill_missing_data_reads": False, **cache}
    database = folder.database(cache)
    return [tensorstore.open(spec, kvstore=database / f"{key}/", read=True) for key in keys]


def open_array(checkpoint: Checkpoint, key: str) -> Callable[[Any], np.ndarray]:
    """A reader of one array, which takes a NumPy index and reads only the chunks under it."""
    import tensorstore

    def result(future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:
            if is_outage(error):
                raise Unreachable(f"{checkpoint.folder} cannot be reached: {cause_of(error)}") from None
            raise InputError(
                f"{checkpoint.folder}: {key} cannot be read, though the checkpoint was whole a moment ago. "
                f"If its run has just deleted it, try again. ({cause_of(error)})"
            ) from None

    check_folder_name(checkpoint.folder)
    part = FROZEN if key in checkpoint.manifest.get("frozen", ()) else ARRAYS
    keys = keys_of_runs(key, checkpoint.manifest["arrays"], checkpoint.config.model)
    runs = [result(future) for future in open_stored(checkpoint.part(part), keys)]
    array = tensorstore.concat(runs, axis=0) if len(runs) > 1 else runs[0]
    return lambda region: result(array[region].read())


def open_unmerged(checkpoint: Checkpoint, name: str, ema: bool = False) -> Callable[[Any], np.ndarray]:
    """A weight, or its running average. One that never changes has none."""
    averaged = f"average.weights.{name}"
    return open_array(checkpoint, averaged if ema and averaged in checkpoint.manifest["arrays"] else f"weights.{name}")


def open_weight(checkpoint: Checkpoint, name: str, ema: bool = False) -> Callable[[Any], np.ndarray]:
    """With the adapter or the trained rows merged in. The index must keep a matrix's two axes."""
    read = open_unmerged(checkpoint, name, ema)
    if f"weights.{name}{ROWS}" in checkpoint.manifest["arrays"]:
        return functools.partial(_with_trained_rows, checkpoint, read, open_unmerged(checkpoint, name + ROWS, ema))
    if f"weights.{name}{A}" not in checkpoint.manifest["arrays"]:
        return read
    read_a, read_b = (open_unmerged(checkpoint, name + side, ema) for side in (A, B))
    dimensions = len(blueprint_of(checkpoint.config.model).weights[name].shape)

    def merged(region: tuple[Any, ...]) -> np.ndarray:
        *stack, inputs, outputs = list(region) + [slice(None)] * (dimensions - len(region))
        change = read_a((*stack, inputs)) @ read_b((*stack, slice(None), outputs))
        return read(region).astype(np.float32) + checkpoint.config.lora.scale * change

    return merged


def _with_trained_rows(
    checkpoint: Checkpoint, read: Callable[[Any], np.ndarray], read_trained: Callable[[Any], np.ndarray], region: Any
) -> np.ndarray:
    rows, columns = (*region, slice(None), slice(None))[:2]
    block, config = read(region).astype(np.float32), checkpoint.config
    trained = read_trained((slice(None), columns))
    put_rows(block, range(config.model.vocab)[rows], np.array(members(config.tuning.tokens)), trained)
    return block


def load_weights(checkpoint: Checkpoint, program: "StepProgram") -> dict[str, jax.Array]:
    """If the program's adapters are not the checkpoint's, those are merged in, and the program's start anew."""
    before, now = checkpoint.config.tuning, program.config.tuning
    if before == now:
        return load_tree(checkpoint, program, "weights")
    if not now.goes_on_from(before):
        return first_weights(program, functools.partial(open_weight, checkpoint), {})

    def load(name: str) -> jax.Array:
        if not name.endswith(ROWS):
            return program.placement.from_regions(name, open_array(checkpoint, f"weights.{name}"))
        rows = read_rows(open_weight(checkpoint, name.removesuffix(ROWS)), now.tokens)
        return program.placement.from_portable(name, rows)

    return {name: load(name) for name in program.layout.splits}


def _small_leaf(numbers: Any, struct: jax.ShapeDtypeStruct) -> jax.Array:
    stored = jax.eval_shape(jax.random.key_data, struct) if is_random_key(struct) else struct
    value = np.asarray(numbers, stored.dtype).reshape(stored.shape)
    array = jax.make_array_from_callback(value.shape, struct.sharding, lambda region: value[region])
    if not is_random_key(struct):
        return array
    kinds = []
    jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), struct)  # It cannot be read off a shape.
    return jax.random.wrap_key_data(array, impl=kinds[0])


def load_tree(checkpoint: Checkpoint, program: "StepProgram", field: str) -> Any:
    """One field of `State`, placed on the program's mesh. Each host reads only its devices' regions, leaf by leaf."""
    placement, manifest = program.placement, checkpoint.manifest

    def load(inner: tuple[Any, ...], struct: jax.ShapeDtypeStruct) -> jax.Array:
        path = (jax.tree_util.GetAttrKey(field), *inner)
        name, key = program.weight_name(path), key_of(path)
        if name and key in manifest["arrays"]:
            placed = placement.from_regions(name, open_array(checkpoint, key), struct.dtype)
            return jax.device_put(placed, struct.sharding)  # It may wait on the host.
        if key in manifest["arrays"]:
            return jax.make_array_from_callback(struct.shape, struct.sharding, open_array(checkpoint, key))
        if key in manifest["small_leaves"]:
            return _small_leaf(manifest["small_leaves"][key], struct)
        raise InputError(
            f"{checkpoint.folder} holds no {key}: it was written with another version of Optax, or that weight did not "
            "train. Branch from it in a new folder with checkpoint.load and checkpoint.load_optimizer=false."
        )

    return jax.tree.map_with_path(load, getattr(program.abstract_state(), field))
