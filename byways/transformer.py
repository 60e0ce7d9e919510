"""The transformer behind the examples and `byways estimate`, in plain JAX.

`docs/workloads.md` describes each name. It needs no fleet, so it also runs on CPUs and real TPUs.
"""

from byways.programs.models.architecture import PRESETS, Architecture, Recipe
from byways.programs.models.batches import counting_batches
from byways.programs.models.decoding import begin, extend
from byways.programs.models.model import BATCH, Model
from byways.programs.models.training import (
    adamw,
    log_likelihoods,
    make_init,
    make_step,
    score,
    state_shapes,
)
from byways.programs.models.transformer import apply_layer, embed

__all__ = [
    "BATCH",
    "PRESETS",
    "Architecture",
    "Model",
    "Recipe",
    "adamw",
    "apply_layer",
    "begin",
    "counting_batches",
    "embed",
    "extend",
    "log_likelihoods",
    "make_init",
    "make_step",
    "score",
    "state_shapes",
]
