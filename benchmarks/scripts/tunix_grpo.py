"""A small GRPO run with stock Tunix: the trainer on one slice and the rollout on another."""

import tempfile

import jax
import numpy as np
import optax
import pathwaysutils
from flax import nnx
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout.base_rollout import RolloutConfig
from tunix.tests import test_common as toys

pathwaysutils.initialize()
training, rollout = (
    jax.sharding.Mesh(half.reshape(-1, 1), ("fsdp", "tp"))
    for half in np.split(np.array(jax.devices()), 2)
)
vocabulary = toys.MockVocab()
size = toys.ModelConfig(num_layers=2, vocab_size=vocabulary.GetPieceSize())
actor, reference = (toys.ToyTransformer(size, rngs=nnx.Rngs(0)) for _ in range(2))
before = jax.device_get(jax.tree.leaves(nnx.state(actor, nnx.Param)))
role = rl_cluster.Role
config = rl_cluster.ClusterConfig(
    role_to_mesh={role.ACTOR: training, role.REFERENCE: training, role.ROLLOUT: rollout},
    rollout_engine="vanilla",
    training_config=rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.sgd(1e-2),
        eval_every_n_steps=100,
        max_steps=3,
        checkpoint_root_directory=tempfile.mkdtemp(),
    ),
    rollout_config=RolloutConfig(max_tokens_to_generate=8, max_prompt_length=16, kv_cache_size=32),
)
engine = rl_cluster.RLCluster(
    actor=actor, reference=reference, tokenizer=vocabulary, cluster_config=config
)


def length(completions, **_):
    return [len(text) / 10 for text in completions]


learner = grpo_learner.GRPOLearner(engine, grpo_learner.GRPOConfig(num_generations=2), length)
learner.train([{"prompts": np.array(["hello world", "input string"] * 2)}] * 3, None)
after = jax.device_get(jax.tree.leaves(nnx.state(engine.actor_trainer.model, nnx.Param)))
moved = np.sqrt(sum(((a - b) ** 2).sum() for a, b in zip(after, before, strict=True)))
print(f"{engine.global_steps} steps moved the weights by {moved:.6f}")
