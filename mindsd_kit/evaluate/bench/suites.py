"""The table of benchmarks."""

import functools
from collections.abc import Callable, Iterator

from mindsd_kit.evaluate.bench import operators, overhead, sparse_call, sparse_kernel, steps
from mindsd_kit.evaluate.timing import BenchSetup, Case

Suites = dict[str, Callable[[BenchSetup], Iterator[Case]]]

DEFAULT_SUITES: Suites = {
    "sparse": sparse_kernel.speed,
    "full": functools.partial(sparse_kernel.speed, share=1),
    "half": sparse_kernel.half_types,
    "precision": sparse_kernel.precision,
    "relpos": operators.rel_pos,
    "roll": operators.roll,
    "fused": operators.fused,
    "overhead": overhead.short_sequences,
}
# The others run only when named. They take minutes on a CPU.
SUITES: Suites = {
    **DEFAULT_SUITES,
    "adaptive": sparse_call.adaptive,
    "block": sparse_call.wan_block,
    "model": steps.over_steps,
    "scale": sparse_kernel.scaling,
}
