"""The workspace that cuDNN's compiled backward asks for, beside the one that jaxtrain prices."""

import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain.kernels import cudnn_sizes
from jaxtrain.kernels.attention import Documents, Mask, Options
from jaxtrain.kernels.cudnn_attention import CudnnAttention
from jaxtrain.kernels.cudnn_sizes import Call

CALLS = {
    "Llama-3 8B": Call(2, 8192, 32, 8, 128, 128),
    "Qwen3-235B": Call(4, 4096, 64, 4, 128, 128),
    "heads of 72": Call(2, 4096, 16, 4, 72, 72),
    "keys of 192 and values of 128": Call(1, 4096, 16, 16, 192, 128),
}


def compiled_and_priced(call: Call, device: Any, packed: bool, deterministic: bool, **options: Any) -> tuple[int, int]:
    """In bytes. `call` has the model's own widths, and `options` go to the compiler. Nothing is allocated."""
    capability = float(device.compute_capability)
    kernel, sharding = CudnnAttention(capability), NamedSharding(Mesh([device], "dp"), PartitionSpec())

    def both_passes(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array) -> Any:
        mask = Mask(True, Documents(ids, ids) if packed else None)
        out, lse = kernel.forward(q, k, v, mask, Options())
        return kernel.backward(q, k, v, mask, Options(), out, lse, out)

    def array(*shape: int, dtype: Any = jnp.bfloat16) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((call.rows, call.length, *shape), dtype, sharding=sharding)

    keys = (array(call.kv_heads, width) for width in (call.head_dim, call.value_dim))
    lowered = jax.jit(both_passes).trace(array(call.heads, call.head_dim), *keys, array(dtype=jnp.int32)).lower()
    text = lowered.compile(options | {"xla_gpu_deterministic_ops": deterministic}).as_text() or ""
    sizes = [int(size) for line in text.splitlines() if "__cudnn" in line for size in re.findall(r"u8\[(\d+)\]", line)]
    padded = Call(*call[:4], *cudnn_sizes.padded_widths(call.head_dim, call.value_dim, packed, capability))
    stores_scores = cudnn_sizes.stores_scores(deterministic, capability)
    return max(sizes), int(padded.workspace_bytes(packed * padded.backward_slots(True), stores_scores))


def agree(compiled: int, priced: int) -> bool:
    return abs(compiled - priced) <= max(0.02 * compiled, 2**24)
