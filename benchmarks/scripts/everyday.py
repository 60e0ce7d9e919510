"""An everyday script: a Flax NNX model is built eagerly, then trained on 8 devices.

Each step uploads a batch and reads the loss.
"""

import jax
import numpy as np
import optax
from flax import nnx

STEPS = 200
BATCH = 16
LENGTH = 32
WIDTH = 64
VOCABULARY = 256


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.attention_norm(x))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.block = Block(rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.block(self.embed(tokens)))


@nnx.jit
def train_step(model, optimizer, tokens):
    def loss_of(model):
        logits = model(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


mesh = jax.sharding.Mesh(np.array(jax.devices()[:8]), "data")
model = Model(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
state = jax.device_put(nnx.state((model, optimizer)), jax.NamedSharding(mesh, jax.P()))
nnx.update((model, optimizer), state)
data = np.random.default_rng(0)
for _ in range(STEPS):
    batch = data.integers(VOCABULARY, size=(BATCH, LENGTH + 1), dtype=np.int32)
    tokens = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
    loss = float(train_step(model, optimizer, tokens))
print(f"{loss:.4f}")
