"""Next-token likelihoods, and a training step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from byways.programs.models import transformer
from byways.programs.models.attention import stripe
from byways.programs.models.model import BATCH, Model, Weights

State = tuple[Weights, Any]  # with the optimizer's


def log_likelihoods(model: Model, weights: Weights, inputs: Array, targets: Array) -> Array:
    """The log-likelihood of each target after the inputs up to it. All are [batch, length]."""
    stripes = model.size("context")
    length = inputs.shape[1]
    inputs, targets = (model.place(stripe(x, stripes), BATCH, "context") for x in (inputs, targets))
    x = transformer.embed(model, weights, inputs)
    positions = stripe(jnp.arange(length)[None], stripes)
    x = transformer.run_layers(model, x, weights["layers"], positions)
    result = score(model, weights, x, targets)
    return stripe(result, length // stripes) if stripes > 1 else result


def score(model: Model, weights: Weights, x: Array, targets: Array) -> Array:
    """Log-likelihoods from the last layer's output. Vocabulary tiling takes the tokens in turns."""
    matrix = transformer.unembedding(model, weights)

    def tile(part: tuple[Array, Array]) -> Array:
        x, targets = part
        return _log_softmax_at(transformer.logits(model, x, weights["final_norm"], matrix), targets)

    if (tiles := model.recipe.vocab_tiling) == 1:
        return tile((x, targets))
    parts = [jnp.moveaxis(a.reshape(len(a), -1, tiles, *a.shape[2:]), 2, 0) for a in (x, targets)]
    return jnp.moveaxis(lax.map(jax.checkpoint(tile), tuple(parts)), 0, 2).reshape(targets.shape)


@jax.custom_vjp
def _log_softmax_at(logits: Array, targets: Array) -> Array:
    return _log_softmax_forward(logits, targets)[0]


def _log_softmax_forward(logits: Array, targets: Array) -> tuple[Array, Any]:
    """Saves only the logits and their normalizer, where JAX would save the softmax too."""
    log_sum = jax.nn.logsumexp(logits, axis=-1)
    picked = jnp.sum(logits * jax.nn.one_hot(targets, logits.shape[-1]), axis=-1)
    return picked - log_sum, (logits, log_sum, targets)


def _log_softmax_backward(saved: Any, grad: Array) -> tuple[Array, None]:
    logits, log_sum, targets = saved
    error = jax.nn.one_hot(targets, logits.shape[-1]) - jnp.exp(logits - log_sum[..., None])
    return grad[..., None] * error, None


_log_softmax_at.defvjp(_log_softmax_forward, _log_softmax_backward)


def adamw(learning_rate: float) -> Any:
    """AdamW on gradients clipped to a norm of 1."""
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate, b2=0.95))


def state_shapes(model: Model, optimizer: Any, weights: Weights | None = None) -> State:
    """The shapes and shardings of a state, for all the model's weights or for the given shapes.

    The optimizer's moments are sharded like the weights, and its counters are replicated.
    """
    weights = weights or model.weight_shapes()
    moments = optax.tree_map_params(
        optimizer,
        lambda _, weight: weight,
        jax.eval_shape(optimizer.init, weights),
        weights,
        transform_non_params=lambda x: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=model.sharding()
        ),
    )
    return weights, moments


def make_init(model: Model, optimizer: Any) -> Callable[[Any], State]:
    """Returns a jitted `init(key) -> state`."""

    def init(key: Array) -> State:
        weights = model.init(key)
        return weights, optimizer.init(weights)

    return jax.jit(init, out_shardings=_shardings(model, optimizer))


def make_step(model: Model, optimizer: Any, loss: Callable[..., Array] | None = None) -> Any:
    """Returns a jitted `step(state, *batch) -> (state, loss)` that donates the state.

    `loss` takes the model, the weights and the batch. By default a batch is inputs and targets.
    """
    loss = loss or _cross_entropy

    def train_step(state: State, *batch: Any) -> tuple[State, Array]:
        weights, moments = state
        value, grads = jax.value_and_grad(loss, argnums=1)(model, weights, *batch)
        updates, moments = optimizer.update(grads, moments, weights)
        return (optax.apply_updates(weights, updates), moments), value

    results = _shardings(model, optimizer), model.sharding()
    return jax.jit(train_step, out_shardings=results, donate_argnums=0)


def _cross_entropy(model: Model, weights: Weights, inputs: Array, targets: Array) -> Array:
    return -log_likelihoods(model, weights, inputs, targets).mean()


def _shardings(model: Model, optimizer: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, state_shapes(model, optimizer))
