"""A model's dimensions and its training recipe, as plain data. Importing this loads no JAX."""

from dataclasses import dataclass
from typing import Literal, get_args

TensorName = Literal["layer_input", "q", "k", "v", "context", "out_proj", "mlpwi", "mlpwo"]
TENSOR_NAMES: tuple[TensorName, ...] = get_args(TensorName)

AXES = ("dp", "fsdp", "expert", "context", "tp")  # in order of rising traffic


@dataclass(frozen=True)
class Architecture:
    """The dimensions of a decoder-only transformer."""

    layers: int
    d_model: int
    heads: int
    kv_heads: int
    head_dim: int
    d_ff: int
    vocab: int
    mlp_gated: bool = True
    tied_embeddings: bool = False
    parallel_block: bool = False  # attention and the MLP read the same input
    experts: int = 0  # 0: the MLP is dense
    experts_per_token: int = 0
    capacity_factor: float | None = None  # None: no token is dropped

    def parameters(self, active_only: bool = False) -> int:
        """Counts the weight matrices. `active_only` counts those that one token meets."""
        attention = 2 * self.d_model * self.head_dim * (self.heads + self.kv_heads)
        experts = self.experts_per_token if active_only else self.experts
        matrices = 3 if self.mlp_gated else 2
        mlp = matrices * self.d_model * self.d_ff * max(experts, 1)
        tables = 1 if self.tied_embeddings or active_only else 2
        router = self.d_model * self.experts
        return self.layers * (attention + mlp + router) + tables * self.vocab * self.d_model


@dataclass(frozen=True)
class Recipe:
    """How a model is computed: its attention, its types, and what it keeps for the gradient.

    `remat` is what the backward pass recomputes: `minimal` keeps all the matmuls' results.
    """

    attention: Literal["flash", "dense"] = "flash"
    remat: Literal["none", "minimal", "full", "custom"] = "full"
    remat_keep: tuple[TensorName, ...] = ()
    remat_offload: tuple[TensorName, ...] = ()
    precision: Literal["f32", "bf16", "int8", "fp8"] = "bf16"
    weight_dtype: Literal["f32", "bf16", "int8"] = "f32"  # int8 is for inference
    vocab_tiling: int = 1  # the logits are computed in this many turns, to save HBM
    scan_layers: bool = True


def _maxtext_2023(*, layers: int, d_model: int, heads: int, d_ff: int) -> Architecture:
    return Architecture(
        layers=layers,
        d_model=d_model,
        heads=heads,
        kv_heads=heads,
        head_dim=256,
        d_ff=d_ff,
        vocab=32768,
        mlp_gated=False,
        tied_embeddings=True,
        parallel_block=True,
    )


PRESETS = {
    "tiny": Architecture(
        layers=2, d_model=64, heads=4, kv_heads=2, head_dim=16, d_ff=128, vocab=16
    ),
    "gpt3-175b": Architecture(
        layers=96,
        d_model=12288,
        heads=96,
        kv_heads=96,
        head_dim=128,
        d_ff=49152,
        vocab=50304,
        mlp_gated=False,
        tied_embeddings=True,
    ),
    "llama3.1-8b": Architecture(
        layers=32, d_model=4096, heads=32, kv_heads=8, head_dim=128, d_ff=14336, vocab=128256
    ),
    "llama3.1-70b": Architecture(
        layers=80, d_model=8192, heads=64, kv_heads=8, head_dim=128, d_ff=28672, vocab=128256
    ),
    "llama3.1-405b": Architecture(
        layers=126, d_model=16384, heads=128, kv_heads=8, head_dim=128, d_ff=53248, vocab=128256
    ),
    "mistral-7b": Architecture(
        layers=32, d_model=4096, heads=32, kv_heads=8, head_dim=128, d_ff=14336, vocab=32000
    ),
    "mixtral-8x7b": Architecture(
        layers=32,
        d_model=4096,
        heads=32,
        kv_heads=8,
        head_dim=128,
        d_ff=14336,
        vocab=32000,
        experts=8,
        experts_per_token=2,
        capacity_factor=1.25,
    ),
    "qwen3-235b-a22b": Architecture(
        layers=94,
        d_model=4096,
        heads=64,
        kv_heads=4,
        head_dim=128,
        d_ff=1536,
        vocab=151936,
        experts=128,
        experts_per_token=8,
    ),
    # The Pathways paper gives its layers and widths. The heads and vocabulary are assumed.
    "pathways-3b": Architecture(
        layers=62,
        d_model=2048,
        heads=16,
        kv_heads=16,
        head_dim=128,
        d_ff=8192,
        vocab=32000,
        mlp_gated=False,
    ),
    "maxtext-16b": _maxtext_2023(layers=32, d_model=5120, heads=32, d_ff=32768),
    "maxtext-22b": _maxtext_2023(layers=48, d_model=6144, heads=24, d_ff=24576),
    "maxtext-32b": _maxtext_2023(layers=32, d_model=10240, heads=32, d_ff=32768),
    "maxtext-128b": _maxtext_2023(layers=64, d_model=10240, heads=64, d_ff=65536),
    "maxtext-512b": _maxtext_2023(layers=128, d_model=20480, heads=64, d_ff=65536),
    "maxtext-1024b": _maxtext_2023(layers=128, d_model=20480, heads=128, d_ff=131072),
}
