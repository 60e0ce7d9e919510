"""Every way of laying out or speeding up the model computes the same function."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from byways import transformer
from byways.programs.models import attention
from byways.transformer import PRESETS, Model, Recipe

TINY = PRESETS["tiny"]
MIXTURE = replace(TINY, experts=4, experts_per_token=2)
PLAIN = Recipe(attention="dense", remat="none", precision="f32")
TOKENS = np.random.default_rng(0).integers(TINY.vocab, size=(4, 17))


def model(arch=TINY, recipe=PLAIN, **axes):
    devices = np.array(jax.devices("cpu")[: int(np.prod(list(axes.values())))])
    return Model(arch, recipe, Mesh(devices.reshape(*axes.values() or [1]), tuple(axes) or "dp"))


def init(model):
    return jax.jit(model.init, out_shardings=model.weight_shardings())(np.zeros(2, np.uint32))


@cache
def unsharded_weights(experts):
    return jax.device_get(init(model(MIXTURE if experts else TINY)))


def weights_of(model):
    """The same weights for every layout, without compiling `init` for each."""
    return jax.device_put(unsharded_weights(model.arch.experts), model.weight_shardings())


def gradient(model, weights_of=weights_of):
    def loss(weights):
        likelihoods = transformer.log_likelihoods(model, weights, TOKENS[:, :-1], TOKENS[:, 1:])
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
    sharded = model(TINY, recipe, fsdp=2, context=2, tp=4)
    assert error(gradient(sharded, init), plain[TINY]) < 1e-5  # so `init` ignores the layout too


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
    weights = weights_of(sharded)
    key = np.ones(2, np.uint32)
    draft = jax.jit(lambda w: transformer.begin(sharded, w, key, TOKENS[:, :4], 4))(weights)
    extend = jax.jit(lambda w, draft: transformer.extend(sharded, w, draft, 2))
    draft = extend(weights, extend(weights, draft))
    whole = draft.tokens
    scored = jax.jit(lambda w: transformer.log_likelihoods(sharded, w, whole[:, :-1], whole[:, 1:]))
    np.testing.assert_allclose(draft.likelihoods, scored(weights)[:, 3:], atol=1e-5)


def test_the_manuals_example_takes_a_step(request, monkeypatch):
    manual = (request.config.rootpath / "docs/workloads.md").read_text()
    source = manual.split("```python\n")[1].split("```")[0]
    devices = jax.devices("cpu")[:2]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    names = {}
    with jax.default_device(devices[0]):
        exec(source, names)
    assert float(names["loss"]) == pytest.approx(
        np.log(TINY.vocab), rel=0.2
    )  # it starts near uniform
