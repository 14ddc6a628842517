"""jaxtrain's training step, started as `jaxtrain train` starts it."""

import numpy as np
import protocol

from jaxtrain import __version__
from jaxtrain.config import load_config
from jaxtrain.engine import devices
from jaxtrain.families.registry import blueprint_of
from jaxtrain.job import backend
from jaxtrain.job.cpu_memory import owning_the_process


@owning_the_process()  # As in a command.
def main():
    job = protocol.Job()
    config = devices.start(load_config(*job.options["settings"], mesh=job.options["mesh"]), job.platform)

    import jax
    import jax.numpy as jnp

    from jaxtrain.step.program import StepProgram

    program = StepProgram(config, backend.ordered(config))
    names = blueprint_of(config.model).weights
    state = program.init_state(
        {name: program.placement.from_portable(name, np.array(job.weight(name))) for name in names}
    )

    def step(batch):
        nonlocal state

        def read(start, stop):
            return {key: column[start:stop] for key, column in batch.items()}

        state, metrics = program.step(state, program.place_batch(read, len(batch["inputs"])), config.optimizer.lr)
        return metrics["loss"]

    def matmul(n):
        x = jax.random.normal(jax.random.key(0), (n, n), "float32" if config.train.precision == "fp32" else "bfloat16")
        return lambda: jnp.dot(x, x).block_until_ready()

    facts = {
        "version": f"jaxtrain {__version__}, JAX {jax.__version__}, {program.lineup.attention.name} attention",
        "compiled_bytes": protocol.compiled_bytes(program.compile_step()),
        "device_kind": jax.devices()[0].device_kind,
    }
    protocol.serve(job, step, lambda: jax.block_until_ready(state), facts, matmul)


main()
