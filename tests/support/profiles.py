"""Stand-ins for a device's profile: fixed timings, and a machine whose clock the test controls."""

import contextlib
import itertools
from dataclasses import dataclass, field, replace
from unittest import mock

from mindsd_kit.kernels import profile
from mindsd_kit.kernels.attention import cpu
from mindsd_kit.kernels.attention.case import ragged_plans
from mindsd_kit.kernels.attention.kernels import ATTENTION
from mindsd_kit.kernels.attention.traits import Traits
from mindsd_kit.kernels.dense import DENSE
from mindsd_kit.kernels.planning.group import GROUP
from mindsd_kit.kernels.profile import clock
from mindsd_kit.kernels.profile.records import KernelTiming, PlanningTiming


def assumed_timings(per_work=1.0, planning=0.1, whole=0.7, in_8_bits=0.6):
    """A context in which every class of call, on any device, has been timed like this."""

    def timing(call, subject, kind, measure):
        size, factor = {"tokens": call.tokens, "heads": call.heads}, in_8_bits if "8bit" in subject else 1
        if kind is PlanningTiming:
            return PlanningTiming(**size, anew=planning, kept=planning)
        timed = {"timed_tokens": call.tokens, "timed_heads": call.heads, "dense_seconds": 1}
        return KernelTiming(**size, **timed, launch=0, whole=whole * factor, per_work=per_work * factor)

    return mock.patch.object(profile, "timing", timing)


@dataclass
class Machine:
    """The CPU's kernels compute, and advance this clock. Times are for one head of 1,024 tokens, in seconds."""

    dense: float = 0.2
    kernel: float = 0.2  # for all of the dense work
    in_8_bits: float = 1  # a factor on that
    by_launch: tuple = (1,)  # the same; None fails to compile, and 0 gives wrong results
    host: float = 0  # for each call of the kernel, whatever its size
    grouping: float = 0.005  # of the queries, and again of the keys
    slowdowns: object = field(default_factory=lambda: itertools.repeat(1))  # by a neighbour
    now: float = 0
    readings: int = 0
    plans: list = field(default_factory=list)

    def read(self):
        self.readings += 1
        return self.now

    def spend(self, seconds, q, power=2):
        self.now += seconds * q.shape[1] * (q.shape[2] / 1024) ** power * next(self.slowdowns)

    def attend(self, q, k, v, plan, scale, out, lse):
        if (factor := self.by_launch[plan.launch]) is None:
            raise RuntimeError("out of resource: shared memory")
        cpu.attend(q, k, v, replace(plan, precision="full"), scale, out, lse)
        out.mul_(factor != 0)
        computed, whole = plan.work(q, k).tolist()
        self.spend(self.kernel * factor * computed / whole * (self.in_8_bits if plan.precision == "8bit" else 1), q)
        self.now += self.host
        self.plans.append(plan)


@contextlib.contextmanager
def as_an_accelerator(machine):
    """CPU calls are timed when they are first met, keep their plans, and have launch settings and 8 bits."""
    sdpa, grouping = DENSE.reference, GROUP.kernels_of("cpu")[0]

    def traits(*_):
        return Traits((64, 32), 1024, 1024, launch_settings=len(machine.by_launch))

    def attend_densely(q, *rest):
        machine.spend(machine.dense, q)
        return sdpa.run(q, *rest)

    def group(x, *rest):
        machine.spend(machine.grouping, x, power=1)
        return grouping.run(x, *rest)

    kernel = replace(cpu.KERNELS[0], run=machine.attend, refusal=lambda *_: None, case=ragged_plans, traits=traits)
    with (
        mock.patch.object(ATTENTION, "kernels", [kernel]),
        mock.patch.object(DENSE, "reference", replace(sdpa, run=attend_densely)),
        mock.patch.object(GROUP, "kernels", [replace(grouping, run=group)]),
        mock.patch.object(clock, "perf_counter", machine.read),
        mock.patch.object(profile, "can_measure", return_value=True),
    ):
        yield machine
