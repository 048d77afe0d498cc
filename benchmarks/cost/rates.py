"""Turns launches into a time. The rates are assumptions; benchmarks/ascend_cost.md lists them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from benchmarks.cost.launch import Launch


@dataclass(frozen=True)
class Rates:
    launch_seconds: float  # on the host
    kernel_seconds: float  # on the device, before any work
    bytes_per_second: float
    flops_per_second: Mapping[str, float]  # by a launch's unit
    sorted_per_second: float
    singles_per_second: float
    ai_cpu_per_second: float | None = None  # elements; None where there is no CANN

    def device_seconds(self, launch: Launch) -> float:
        work = max(
            launch.moved / self.bytes_per_second,
            launch.flops / self.flops_per_second[launch.unit],
            launch.sorted_elements / self.sorted_per_second,
            launch.single_elements / self.singles_per_second,
        )
        if self.ai_cpu_per_second is not None:
            work = max(work, launch.ai_cpu_elements / self.ai_cpu_per_second)
            work += launch.staged and self.kernel_seconds + launch.staged / self.bytes_per_second
        return self.kernel_seconds + work

    def seconds(self, launches: Iterable[Launch]) -> float:
        """From an idle device to the last result: the host issues launches, and the device runs them in order."""
        host = device = 0.0
        for launch in launches:
            host += self.launch_seconds
            device = max(host, device) + self.device_seconds(launch)
            if launch.waits:
                host = device
        return device


ASCEND_A2 = Rates(
    launch_seconds=50e-6,
    kernel_seconds=3e-6,
    bytes_per_second=1.3e12,
    flops_per_second={"half": 220e12, "float": 55e12, "attention": 170e12},
    sorted_per_second=4e9,
    singles_per_second=4e9,
    ai_cpu_per_second=50e6,
)
