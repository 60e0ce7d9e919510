"""Prices a program for TPUs from its operations, and never from CPU timings.

A program passes through these modules in order:

1. `ir` holds it as `compiler.reader` read it, and `kinds` sorts its operations into families.
2. `simplify` rewrites its collectives as XLA would, and `fusion` groups operations into kernels.
3. `fused` decides where each value lies, and `memory` finds the peak of HBM.
4. `work` prices one kernel, with `mxu` for matmuls and `pallas` for Pallas kernels. `collectives`
   prices one transfer, and `loops` counts trips.
5. `overlap` finds what compute hides, and `price` adds it all up.
6. `scheduling` lists the same amounts by operation, as a `schedule`, which `unroll` draws.
7. `explain` and `capacity` put the result into words.

The constants are in `cluster.calibration`. To price a new operation, give it a family in `kinds`,
or a rule in `work`; `reader` keeps only the attributes that it is told to.
"""
