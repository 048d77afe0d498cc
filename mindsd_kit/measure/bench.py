"""The table of benchmarks."""

from collections.abc import Callable, Iterator

from mindsd_kit.measure import operators, pipelines, sparse_kernel
from mindsd_kit.measure.timing import Case, Setup

SUITES: dict[str, Callable[[Setup], Iterator[Case]]] = {
    "sparse": sparse_kernel.speed,
    "precision": sparse_kernel.precision,
    "relpos": operators.rel_pos,
    "roll": operators.roll,
    "fused": operators.fused,
    "overhead": pipelines.short_sequences,
    "presets": pipelines.presets,
}
DEFAULT_SUITES = [name for name in SUITES if name != "presets"]  # That one takes minutes.
