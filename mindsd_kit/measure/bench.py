"""The table of benchmarks."""

from collections.abc import Callable, Iterator

from mindsd_kit.measure import operators, overhead, sparse_kernel
from mindsd_kit.measure.timing import Case, Setup

SUITES: dict[str, Callable[[Setup], Iterator[Case]]] = {
    "sparse": sparse_kernel.speed,
    "precision": sparse_kernel.precision,
    "relpos": operators.rel_pos,
    "roll": operators.roll,
    "fused": operators.fused,
    "overhead": overhead.short_sequences,
}
