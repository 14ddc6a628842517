"""Whether a run on GPUs is long enough to try its layers unrolled, which compiles for longer and runs faster."""

from jaxtrain.config import Config
from jaxtrain.methods.lineup import Contest, Method
from jaxtrain.parallel.traced.flops import model_flops_per_token

# The further compiling for a dense layer on one GPU, and factors on that. All are rounded from timings.
SECONDS_A_LAYER, WITH_EXPERTS, ON_SEVERAL_GPUS = 2, 3, 2
# Every start pays for it, so it must stay under both of these. A winner of the race gains at least that share.
MOST_SECONDS, MOST_OF_THE_RUN = 600, 0.01
FLOPS_PER_S = 5e14


def contests(config: Config, tokens: int) -> list[Contest]:
    """For a run of that many tokens. None where the loop has no rival."""
    loop, is_named = Method("loop", lambda: False), bool(config.train.unroll)
    if config.mesh.pp > 1 or not (is_named or (config.train.unroll is None and _repays_compiling(config, tokens))):
        return []
    unrolled = Method("unrolled", lambda: True, only_if_faster=not is_named)
    return [Contest("unroll", "train.unroll", [unrolled] if is_named else [loop, unrolled], loop, is_named)]


def _repays_compiling(config: Config, tokens: int) -> bool:
    model, length, gpus = config.model, config.data.seq_len, config.mesh.devices
    compiling = model.depth * SECONDS_A_LAYER * WITH_EXPERTS ** bool(model.experts) * ON_SEVERAL_GPUS ** (gpus > 1)
    if not tokens or compiling > MOST_SECONDS:
        return False
    running = tokens * model_flops_per_token(model, length / 2, config.tuning, length) / gpus / FLOPS_PER_S
    return compiling <= MOST_OF_THE_RUN * running
