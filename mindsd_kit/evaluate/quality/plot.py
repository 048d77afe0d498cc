"""The picture of error against time."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from mindsd_kit.evaluate.quality.curves import VARIANTS
from mindsd_kit.evaluate.quality.study import Attention
from mindsd_kit.generation.io.output_files import replacing


def save_plot(results: Sequence[Attention], path: Path) -> None:
    figure = Figure(figsize=(5.5 * len(results), 4.2), layout="constrained")
    for axes, result in zip(figure.subplots(1, len(results), squeeze=False)[0], results, strict=True):
        for index, variant in enumerate(VARIANTS):
            if points := [(point.time, point.error) for point in result.points if point.method == variant.name]:
                axes.plot(*zip(*points, strict=True), f"o-C{index}", label=variant.name, markersize=4)
        axes.set_title(f"{result.source}, {result.tokens:,} tokens", parse_math=False)
        axes.set(xlabel="time with planning, as a share of dense", ylabel="mean relative error", yscale="log", xlim=0)
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.yaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
        )
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
