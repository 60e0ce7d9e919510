from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

from byways import BywaysError, transformer
from byways.examples import pipeline
from byways.transformer import PRESETS, Model, Recipe

ARCH = replace(PRESETS["tiny"], layers=5)
RECIPE = Recipe(attention="dense", remat="none", precision="f32")
TOKENS = np.random.default_rng(0).integers(ARCH.vocab, size=(4, 2, 9), dtype=np.int32)


def joined(parts):
    parts = jax.device_get(parts)
    layers = jax.tree.map(lambda *own: np.concatenate(own), *(part["layers"] for part in parts))
    return parts[0] | parts[-1] | {"layers": layers}


def test_gradients_equal_the_unpipelined_ones():
    meshes = [Mesh(np.array([jax.devices()[first]]), "fsdp") for first in (0, 16)]
    chunks = pipeline.make_chunks(ARCH, RECIPE, meshes, 4, optax.sgd(1))
    states = [chunk.init(np.array([0, i], np.uint32)) for i, chunk in enumerate(chunks)]
    states = pipeline.accumulate(chunks, states, pipeline.interleaved(2, 4), TOKENS)
    whole = Model(ARCH, RECIPE, Mesh(np.array(jax.devices("cpu")[:1]), "dp"))
    rows = TOKENS.reshape(8, 9)
    with jax.default_device(jax.devices("cpu")[0]):
        loss = jax.value_and_grad(
            lambda w: -transformer.log_likelihoods(whole, w, rows[:, :-1], rows[:, 1:]).mean()
        )
        value, want = jax.device_get(jax.jit(loss)(joined([state.weights for state in states])))
    assert float(states[-1].sums.loss) / 4 == pytest.approx(value)
    got = joined([state.sums.grads for state in states])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a / 4, b, atol=1e-6), got, want)


@pytest.mark.parametrize(
    ("stages", "subslices", "message"),
    [
        (5, 1, "5 stages.*there are 3; valid is --stages 3, or --subslices 2"),
        (None, 8, "cut through a host, since a slice has 4; valid is --subslices 4"),
    ],
)
def test_an_invalid_split(stages, subslices, message):
    with pytest.raises(BywaysError, match=message):
        pipeline.stage_meshes(jax.devices(), stages, subslices)
