"""A host finds an executable again after an edit that only moves the script's lines."""

import jax
import numpy as np
from jaxlib import xla_client

from byways.programs.compiler import modules
from byways.programs.compiler.cache import Cache
from byways.programs.compiler.cpu_runtime import CpuDevices
from byways.programs.runtime.instructions import XlaSource


def code_of(script):
    namespace = {}
    exec(compile(script, "script.py", "exec"), namespace)
    shape = jax.ShapeDtypeStruct((), np.float32)
    return modules.to_bytecode(jax.jit(namespace["step"]).lower(shape).compiler_ir())


def test_moved_lines_hit_and_changed_code_misses(tmp_path):
    def run(script):
        options = xla_client.CompileOptions().SerializeAsString()
        source = XlaSource(code=code_of(script), options=options, devices=1, cache=Cache(tmp_path))
        program = CpuDevices().load(source)
        [result] = program.run([{0: np.array(1, np.float32)}])
        return program.compiled.lookup, float(result[0])

    script = "def step(x): return x + 2"
    assert code_of(script) != code_of(f"\n{script}")
    assert run(script) == ("miss", 3)
    assert run(f"\n{script}") == ("hit", 3)
    assert run(script.replace("2", "3")) == ("miss", 4)
