"""Each family in bf16 and FP8. JAXTRAIN_ALL_MESHES=1 runs all of them in both, with and without adapters."""

import itertools

import numpy as np
import pytest

from jaxtrain.config import load_config, resolve
from jaxtrain.step.program import StepProgram
from tests.families.test_published import EVERYTHING
from tests.layouts import answer_of, awkward_batch, random_weights

FAMILIES = ("deepseek", "glm", "gemma", "gpt-oss", "olmo", "qwen2-moe")
FAMILIES += ("qwen3.5", "kimi-linear", "granite-hybrid", "lfm2", "llama4")
ADAPTERS = "lora.rank=2 lora.targets=*"
# Of all gradients together, over their norm. bf16 keeps 8 bits of a value and FP8 3 or 4; a lost scale gives 1 or more.
MOST_ERROR = {"bf16": 0.1, "fp8": 0.4}
USUAL = [("gemma", ""), ("gpt-oss", ADAPTERS)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tuning"), list(itertools.product(FAMILIES, ("", ADAPTERS))) if EVERYTHING else USUAL
)
def test_the_gradients_are_near_those_in_fp32(family, tuning):
    def gradients(precision):
        settings = f"model.preset=tiny-{family} model.layers=2 data.seq_len=16 train.global_batch=4 {tuning}"
        config = resolve(load_config(*settings.split(), f"train.precision={precision}", mesh="dp=1"))
        program = StepProgram(config)
        weights = {name: x.astype(program.placement.stored_dtype(name)) for name, x in random_weights(config).items()}
        found = answer_of(program, awkward_batch(config), weights).gradients
        return np.concatenate([gradient.ravel() for gradient in found.values()])

    exact = gradients("fp32")
    for precision in MOST_ERROR if EVERYTHING else ["fp8"]:  # An FP8 step runs all but its matmuls in bf16.
        error = np.linalg.norm(gradients(precision) - exact) / np.linalg.norm(exact)
        print(family, tuning, precision, error)
        assert 0 < error < MOST_ERROR[precision], precision
