"""Lowers a Pallas TPU kernel twice, in the script's process: for its price, and for its values.

`pallas_branches` describes the result. Importing this module imports neither Pallas nor JAX.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import wrapt


@dataclass(frozen=True)
class _Settings:
    """What the current fleet needs of a kernel."""

    shapes_only: bool
    uncharged_callbacks: Callable[[], AbstractContextManager[None]]


_settings: _Settings | None = None


def install(
    *, shapes_only: bool, uncharged_callbacks: Callable[[], AbstractContextManager[None]]
) -> None:
    """Takes effect when the script imports Pallas. A later call replaces the settings."""
    global _settings
    previous = _settings
    _settings = _Settings(shapes_only=shapes_only, uncharged_callbacks=uncharged_callbacks)
    if previous is None:
        for name, primitive in (("pallas_call", "pallas_call_p"), ("mpmd", "mpmd_map_p")):
            wrapt.register_post_import_hook(partial(_wrap, primitive), f"jax._src.pallas.{name}")
        wrapt.register_post_import_hook(_fill_gaps, "jax._src.pallas.mosaic.pipeline")
    elif previous.shapes_only != shapes_only:
        import jax

        jax.clear_caches()


def _fill_gaps(pipeline_module: Any) -> None:
    from byways.programs.compiler import pallas_gaps

    pallas_gaps.inline_pipelines(pipeline_module)
    pallas_gaps.lower_packing()


def _wrap(primitive_name: str, module: Any) -> None:
    from jax._src.interpreters import mlir

    primitive = getattr(module, primitive_name)
    for_tpu = mlir._lowerings[primitive].rule

    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        from byways.programs.compiler import pallas_interpreters

        assert _settings is not None
        is_for_tpu = tuple(ctx.platforms or ctx.module_context.platforms) == ("tpu",)
        if _settings.shapes_only or not is_for_tpu:
            return for_tpu(ctx, *operands, **params)
        with _settings.uncharged_callbacks():
            if params["interpret"]:  # the script's own choice
                return for_tpu(ctx, *operands, **params)
            return pallas_interpreters.lower_twice(for_tpu, ctx, operands, params)

    mlir.register_lowering(primitive, lower)
