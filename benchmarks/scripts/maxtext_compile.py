"""Runs stock MaxText's trainer with the given flags, and stops once its train step has compiled."""

import runpy
import sys

from jax._src import compiler

compile_or_get_cached = compiler.compile_or_get_cached


def compile_and_stop(backend, module, *args, **kwargs):
    name = module.operation.attributes["sym_name"].value
    executable = compile_or_get_cached(backend, module, *args, **kwargs)
    if name == "jit_train_step":
        sys.exit(0)
    return executable


compiler.compile_or_get_cached = compile_and_stop
runpy.run_module("maxtext.trainers.pre_train.train", run_name="__main__")
