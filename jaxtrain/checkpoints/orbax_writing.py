"""Writes a snapshot in Orbax's format. Importing this takes seconds, so only the thread that saves does.

Orbax's checkpointers wait for a process that has failed, its handler of JAX arrays keeps them on the device until they
are written, and it cannot write to S3. So we drive the tree handler below the checkpointers. It chooses each array's
chunks and describes the tree, and our handler sends the shards to whichever `Place` holds the checkpoint.
"""

import asyncio
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from jaxtrain.checkpoints.arrays import open_stored
from jaxtrain.checkpoints.snapshot import HostShards
from jaxtrain.files.place import Place
from jaxtrain.files.storage.folder import Folder

# A reader decodes whole chunks, so they bound what it reads beyond its own region.
CHUNK_BYTES = 32 << 20
# For the slowest process to finish writing. A dead process is noticed much sooner, by its heartbeat.
TIMEOUT_S = 3600
# Orbax's own settings, under which the whole index is one node, and so one request.
_WRITING = {
    "config": {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 100_000_000, "manifest_kind": "single"},
    "assume_config": True,
    "cache_pool": {"total_bytes_limit": 100_000_000},
}


def own_part(rank: int) -> str:
    """The name under which a process writes its shards."""
    return f"ocdbt.process_{rank}"


class _HostShardsHandler(ocp.type_handlers.NumpyHandler):
    """Stores the shards of all processes as one array, which any program can restore with Orbax as a NumPy array."""

    def __init__(self, database: Any) -> None:
        super().__init__()
        self._database = database

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        # Every write ends before a failure is raised, since the folder is then removed.
        for outcome in await asyncio.gather(*map(self._write, values, infos), return_exceptions=True):
            if outcome is not None:
                raise outcome
        return []

    async def _write(self, value: HostShards, info: Any) -> None:
        if not value.shards:
            return
        # Chunks are cut between layers and experts first, since an export reads those one at a time.
        chunking = ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES, shard_axes=value.stacked_axes)
        spec = ocp.type_handlers.get_json_tspec_write(
            info, True, value.shape, value.shard_shape, value.dtype, jax.process_index(), arg=chunking
        )
        spec["metadata"]["compressor"] = None  # It would spend the hosts' cores for a few percent.
        del spec["kvstore"]
        array = await tensorstore.open(
            spec | {"dtype": value.dtype.name}, kvstore=self._database / f"{info.name}/", create=True, open=True
        )
        for region, values in value.shards:
            await array[region].write(values, can_reference_source_data_indefinitely=True)


def write_shards(folder: Place, arrays: dict[str, HostShards]) -> None:
    """Returns once this process's shards are stored, under its `own_part`."""
    database = (folder / own_part(jax.process_index())).database(_WRITING)
    registry = ocp.type_handlers.create_type_handler_registry(
        (HostShards, _HostShardsHandler(database)), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, type_handler_registry=registry)
    with tempfile.TemporaryDirectory() as scratch:
        handler.save(epath.Path(scratch), args=ocp.args.PyTreeSave(arrays))
        for name in Folder(scratch).files():  # On process 0, the description of the tree.
            (folder / name).put(Folder(scratch, name).read_bytes())


def check_shards(folder: Place) -> None:
    """Reads the end of each chunk that this process wrote. Nothing else would notice a data file that was lost."""
    database = (folder / own_part(jax.process_index())).database(_WRITING)
    for ending in [database.read(key, byte_range=slice(-1, None)) for key in database.list().result()]:
        if not ending.result().value:
            raise OSError("a data file was lost after it was written")


def meet(name: str) -> None:
    """A barrier that runs on no device, so a background thread may use it."""
    ocp.multihost.get_barrier_sync_fn()(key=name, timeout_ms=1000 * TIMEOUT_S)


def join_shards(folder: Place, keys: list[str]) -> None:
    """Joins the indexes of all processes, once each has written, and checks that they cover every array."""
    together = tensorstore.Transaction(atomic=True)
    whole = folder.database(_WRITING).with_transaction(together)
    parts = [(folder / own_part(rank)).database(_WRITING) for rank in range(jax.process_count())]
    for copying in [part.experimental_copy_range_to(whole) for part in parts]:
        copying.result()
    together.commit_sync()
    checks = [array.result().storage_statistics(query_fully_stored=True) for array in open_stored(folder, keys)]
    for key, check in zip(keys, checks, strict=True):
        if not check.result().fully_stored:
            raise OSError(f"part of {key} was not written")
