"""What the cost model expects of an Ascend A2. Nothing runs on a device, so it is the same on every machine."""

import typer

from benchmarks.cost.ascend import CALLS, Call, count_dense, count_sparse
from benchmarks.cost.counting import Counting
from benchmarks.cost.rates import ASCEND_A2
from mindsd_kit.config import load_config
from mindsd_kit.evaluate.bench.sparse_kernel import grid_of
from mindsd_kit.evaluate.wording import table

_HEADING = ("", "ms", "of dense", "launches", "GB moved", "TFLOP", "peak MB", "largest tensor MB", "on the AI CPU")


def main(tokens: int | None = None) -> None:
    for call in CALLS if tokens is None else [Call("One call", grid_of(tokens), CALLS[0].heads)]:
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
        rows = [(name, *_figures(counted, dense_seconds)) for name, counted in counts.items()]
        print(f"{call.name}: {call.tokens} tokens, {call.heads} heads, modelled in bfloat16 on an A2")
        print(table([_HEADING, *rows]), end="\n\n")


def _figures(counted: Counting, dense_seconds: float) -> tuple[str, ...]:
    launches, seconds = counted.launches, ASCEND_A2.seconds(counted.launches)
    return (
        f"{seconds * 1000:.2f}",
        f"{seconds / dense_seconds:.1%}",
        str(len(launches)),
        f"{sum(launch.moved + launch.staged for launch in launches) / 1e9:.1f}",
        f"{sum(launch.flops for launch in launches) / 1e12:.1f}",
        f"{counted.peak / 1e6:.0f}",
        f"{counted.largest / 1e6:.0f}",
        ", ".join(launch.name for launch in launches if launch.ai_cpu_elements) or "none",
    )


if __name__ == "__main__":
    typer.run(main)
