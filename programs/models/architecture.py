"""A model's dimensions and its training recipe, as plain data. Importing this loads no JAX."""

from dataclasses import dataclass
from typing import Literal, get_args

TensorName = Literal["layer_input", "q", "k", "v", "context", "out_proj", "mlpwi", "mlpwo"]
TENSOR_NAMES: tuple[TensorName, ...] = get_args(TensorName)

AXES = ("dp", "fsdp", "expert", "context", "tp")  # in order of rising traffic


@dataclass(frozen=True)
class Architecture:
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
    experts: int = 0
    experts_per_token: int = 0
    capacity_factor: float | None = None  # None: no token is dropped

    def parameters(self, active_only: bool = False) -> int:
        """Counts the weight matrices. `active_only` counts those that one token meets."""
        attention = 2 * self.d_model * self.head_dim * (self.heads + self.kv_heads)
        copies = (self.experts_per_token if active_only else self.experts) or 1
        mlp = (2 + self.mlp_gated) * self.d_model * self.d_ff * copies
        tables = 1 if self.tied_embeddings or active_only else 2
        layer = attention + mlp + self.d_model * self.experts
        return self.layers * layer + tables * self.vocab * self.d_model


@dataclass(frozen=True)
class Recipe:
    """`remat` is what the backward pass recomputes: `minimal` keeps all the matmuls' results."""

    attention: Literal["flash", "dense"] = "flash"
    remat: Literal["none", "minimal", "full", "custom"] = "full"
    remat_keep: tuple[TensorName, ...] = ()
    remat_offload: tuple[TensorName, ...] = ()
    precision: Literal["f32", "bf16", "int8", "fp8"] = "bf16"
    weight_dtype: Literal["f32", "bf16", "int8"] = "f32"  # int8 is for inference
    vocab_tiling: int = 1
    scan_layers: bool = True


def _maxtext_2023(layers: int, d_model: int, heads: int, d_ff: int) -> Architecture:
    return Architecture(layers, d_model, heads, heads, 256, d_ff, 32768, False, True, True)


PRESETS = {
    "tiny": Architecture(2, 64, 4, 2, 16, 128, 16),
    "gpt3-175b": Architecture(96, 12288, 96, 96, 128, 49152, 50304, False, True),
    "llama3.1-8b": Architecture(32, 4096, 32, 8, 128, 14336, 128256),
    "llama3.1-70b": Architecture(80, 8192, 64, 8, 128, 28672, 128256),
    "llama3.1-405b": Architecture(126, 16384, 128, 8, 128, 53248, 128256),
    "mistral-7b": Architecture(32, 4096, 32, 8, 128, 14336, 32000),
    "mixtral-8x7b": Architecture(
        32, 4096, 32, 8, 128, 14336, 32000, experts=8, experts_per_token=2, capacity_factor=1.25
    ),
    "qwen3-235b-a22b": Architecture(
        94, 4096, 64, 4, 128, 1536, 151936, experts=128, experts_per_token=8
    ),
    # The Pathways paper gives its layers and widths. The heads and vocabulary are assumed.
    "pathways-3b": Architecture(62, 2048, 16, 16, 128, 8192, 32000, False),
    "maxtext-16b": _maxtext_2023(32, 5120, 32, 32768),
    "maxtext-22b": _maxtext_2023(48, 6144, 24, 24576),
    "maxtext-32b": _maxtext_2023(32, 10240, 32, 32768),
    "maxtext-128b": _maxtext_2023(64, 10240, 64, 65536),
    "maxtext-512b": _maxtext_2023(128, 20480, 64, 65536),
    "maxtext-1024b": _maxtext_2023(128, 20480, 128, 131072),
}
