"""What the cost model expects of an Ascend A2. Nothing runs on a device, so it is the same on every machine."""

from collections.abc import Iterator

from mindsd_kit.config import load_config
from mindsd_kit.evaluate.bench.sparse_kernel import grid_of
from mindsd_kit.evaluate.cost.ascend import CALLS, Call, count_dense, count_sparse
from mindsd_kit.evaluate.cost.counting import Counting
from mindsd_kit.evaluate.cost.rates import ASCEND_A2
from mindsd_kit.evaluate.timing import Case, Entry, Setup


def modelled(setup: Setup) -> Iterator[Case]:
    for call in CALLS if setup.tokens is None else [Call("One call", grid_of(setup.tokens), CALLS[0].heads)]:
        dense = count_dense(call)
        default, plain = (count_sparse(call, load_config(preset)) for preset in ("balanced", "rainfusion"))
        counts = {
            "npu_fusion_attention": dense,
            "balanced, steady": default.kept,
            **({"balanced, steady, first layer": default.first} if call.text else {}),
            "balanced, planning anew": default.fresh,
            "rainfusion": plain.kept,
        }
        dense_seconds = ASCEND_A2.seconds(dense.launches)
        entries = [_entry(name, counted, dense_seconds) for name, counted in counts.items()]
        entries[0].is_baseline = True
        yield Case(f"{call.name}: {call.tokens} tokens, {call.heads} heads, modelled in bfloat16 on an A2", entries)


def _entry(name: str, counted: Counting, dense_seconds: float) -> Entry:
    launches, seconds = counted.launches, ASCEND_A2.seconds(counted.launches)
    on_ai_cpu = ", ".join(launch.name for launch in launches if launch.ai_cpu_elements)
    facts = (
        f"{seconds / dense_seconds:.1%} of dense",
        f"{len(launches)} {'launch' if len(launches) == 1 else 'launches'}",
        f"{sum(launch.moved + launch.staged for launch in launches) / 1e9:.1f} GB moved",
        f"{sum(launch.flops for launch in launches) / 1e12:.1f} TFLOP",
        f"largest tensor {counted.largest / 1e6:.0f} MB",
        f"on the AI CPU: {on_ai_cpu or 'none'}",
    )
    return Entry(
        name, seconds=seconds, speed_up=dense_seconds / seconds, peak_bytes=counted.peak, note=", ".join(facts)
    )
