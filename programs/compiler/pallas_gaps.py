"""Gives Pallas' interpreters what they lack: packing, and in older JAX the pipeline primitive."""

from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax._src import config, dtypes
from jax._src.interpreters import mlir
from jax._src.pallas.mosaic import primitives
from jax._src.state import discharge


def inline_pipelines(pipeline_module: Any) -> None:
    """Traces `emit_pipeline` as its loop of DMAs, which is what its primitive lowers to."""
    primitive = getattr(pipeline_module, "emit_pipeline_p", None)
    if primitive is None or primitive in discharge._discharge_rules:
        return
    always_off = {"use_emit_pipeline_primitive": SimpleNamespace(value=False)}
    pipeline_module.config = SimpleNamespace(**vars(config) | always_off)


def lower_packing() -> None:
    pack = mlir.lower_fun(_pack, multiple_results=False)
    mlir.register_lowering(primitives.pack_elementwise_p, pack)
    unpack = mlir.lower_fun(_unpack, multiple_results=False)
    mlir.register_lowering(primitives.unpack_elementwise_p, unpack)


def _unsigned(dtype: Any) -> Any:
    return jnp.dtype(f"uint{dtypes.itemsize_bits(dtype)}")


def _pack(*sources: Any, packed_dtype: Any) -> Any:
    """The first source takes the lowest bits."""
    word = _unsigned(sources[0].dtype)
    packed = jnp.zeros(sources[0].shape, jnp.uint32)
    for index, source in enumerate(sources):
        bits = lax.bitcast_convert_type(source.astype(packed_dtype), _unsigned(packed_dtype))
        packed |= bits.astype(jnp.uint32) << (index * dtypes.itemsize_bits(packed_dtype))
    return packed.astype(word)


def _unpack(packed: Any, *, index: int, packed_dtype: Any, unpacked_dtype: Any) -> Any:
    word = lax.bitcast_convert_type(packed, _unsigned(packed.dtype)).astype(jnp.uint32)
    bits = (word >> (index * dtypes.itemsize_bits(packed_dtype))).astype(_unsigned(packed_dtype))
    return lax.bitcast_convert_type(bits, packed_dtype).astype(unpacked_dtype)
