"""A layer that works along the sequence, through the commands."""

import jax.numpy as jnp
import pytest
from jax import lax

from jaxtrain import evaluate, generate, train
from tests.own_models.layers import Kit, family
from tests.training import column

MODEL = "model.family=chunked model.layers=1 model.hidden=16 model.mlp=8 data.seq_len=18 train.global_batch=2"


def chunked(m, x, ops):
    """Its chunks divide the run's rows and no power of two."""
    ops.report("loss", ops.is_token.sum() * 7.0)
    chunks = x.reshape(len(x), -1, 9, x.shape[2]).swapaxes(0, 1)
    out = lax.scan(lambda state, it: (jnp.tanh(state + it @ m.square[...]),) * 2, 0 * chunks[0], chunks)[1]
    return out.swapaxes(0, 1).reshape(x.shape)


@pytest.mark.slow
def test_it_trains_once_the_advice_is_taken_and_its_flops_count(tmp_path, capsys):
    family("chunked", lambda sizes: Kit(sizes, chunked))
    (text := tmp_path / "text.txt").write_text("Some words to train on. " * 9)
    run = [*MODEL.split(), f"data.train={text}", "train.steps=1", "train.peak_tflops=1", "checkpoint.every=1"]
    run += ["--out", str(out := tmp_path / "run")]
    assert train.main(run) == 2 and not out.exists()
    assert "data.packing=false would work" in (said := capsys.readouterr().err) and "long_documents=split" in said
    assert train.main([*run, "data.packing=false", "data.long_documents=split"]) == 0
    flops = column(out, "mfu")[0] * 1e12 / column(out, "tokens_per_s")[0]
    assert flops == pytest.approx(6 * (16 * 16 + 257 * 16)) and column(out, "layers_loss") == [7]
    capsys.readouterr()
    assert generate.main([str(out), "--prompt", "Some"]) == 2
    assert "cannot generate" in capsys.readouterr().err
    assert evaluate.main([str(out), "data.eval=synthetic", "data.packing=true"]) == 2
    assert evaluate.main([str(out), "data.eval=synthetic"]) == 0
