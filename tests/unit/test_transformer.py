"""Every way of laying out or speeding up the model computes the same function."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from byways.programs.models import attention, decoding, training
from byways.programs.models.architecture import PRESETS, Recipe
from byways.programs.models.model import Model

TINY = PRESETS["tiny"]
MIXTURE = replace(TINY, experts=4, experts_per_token=2)
PLAIN = Recipe(attention="dense", remat="none", precision="f32")
TOKENS = np.random.default_rng(0).integers(TINY.vocab, size=(4, 17))


def model(arch=TINY, recipe=PLAIN, **axes):
    devices = np.array(jax.devices("cpu")[: int(np.prod(list(axes.values())))])
    return Model(arch, recipe, Mesh(devices.reshape(*axes.values() or [1]), tuple(axes) or "dp"))


def weights_of(model):
    return jax.jit(model.init, out_shardings=model.weight_shardings())(np.zeros(2, np.uint32))


def gradient(model):
    def loss(weights):
        likelihoods = training.log_likelihoods(model, weights, TOKENS[:, :-1], TOKENS[:, 1:])
        return (likelihoods * np.arange(16)).mean()  # the weighting checks their order

    grads = jax.jit(jax.grad(loss))(weights_of(model))
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(grads)])


@pytest.fixture(scope="module")
def plain():
    return {arch: gradient(model(arch)) for arch in (TINY, MIXTURE)}


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_blocks_stripes_tiles_and_remat(plain, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", 4)
    recipe = replace(
        PLAIN, attention="flash", remat="custom", remat_keep=("context",), vocab_tiling=2
    )
    assert error(gradient(model(TINY, recipe, fsdp=2, context=2, tp=4)), plain[TINY]) < 1e-5


def test_experts_with_room_for_every_token_match_dropless_ones(plain):
    roomy = model(replace(MIXTURE, capacity_factor=2), expert=2, tp=2)
    assert error(gradient(roomy), plain[MIXTURE]) < 1e-5


def test_sending_tokens_to_experts_on_other_devices():
    everyone = replace(MIXTURE, experts_per_token=4)  # so the routing is balanced
    assert error(gradient(model(everyone, expert=2, tp=2)), gradient(model(everyone))) < 1e-5


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_narrow_matmuls_stay_close(precision, plain):
    assert (
        1e-3 < error(gradient(model(TINY, replace(PLAIN, precision=precision))), plain[TINY]) < 0.2
    )


def test_sampling_with_the_cache_reports_the_trainers_likelihoods():
    sharded = model(dp=2, tp=2)
    weights, key = weights_of(sharded), np.ones(2, np.uint32)
    draft = jax.jit(lambda w: decoding.begin(sharded, w, key, TOKENS[:, :4], 4))(weights)
    extend = jax.jit(lambda w, draft: decoding.extend(sharded, w, draft, 2))
    *_, whole, reported = extend(weights, extend(weights, draft))
    scored = jax.jit(lambda w: training.log_likelihoods(sharded, w, whole[:, :-1], whole[:, 1:]))
    np.testing.assert_allclose(reported, scored(weights)[:, 3:], atol=1e-5)
