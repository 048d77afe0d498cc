"""The quality benchmark's results as text."""

from mindsd_kit.evaluate.quality.limits import EightBits, Held
from mindsd_kit.evaluate.quality.study import Attention, Results
from mindsd_kit.evaluate.wording import table


def tables(results: Results, pipeline: str) -> list[str]:
    texts = []
    for source in results.attention:
        parts = [_methods(source)] if source.points else []
        parts += [_limits(source.limits)] if source.limits else []
        parts += [_eight_bits(source.eight_bits)] if source.eight_bits else []
        if parts:
            title = f"Attention of {source.source}: {source.heads} heads, {source.tokens:,} tokens"
            texts += [f"{title}\n{parts[0]}", *parts[1:]]
    for schedule, outcomes in results.generations.items():
        rows = [(o.config, f"{o.speed_up:.2f}×", f"{o.psnr:.1f} dB", f"{o.lowest_psnr:.1f} dB") for o in outcomes]
        heading = ("config", "speed-up", "PSNR", "lowest")
        texts.append(f"Whole generations of {pipeline}, {schedule}\n{table([heading, *rows])}")
    return texts


def _methods(source: Attention) -> str:
    heading = ("method", "sparsity", "work", "time", "planning", "error", "at equal work", "at equal time")
    rows = [
        (
            point.method,
            f"{point.sparsity:g}",
            *(f"{share:.1%}" for share in (point.work, point.time, point.planning)),
            f"{point.error:.3f}",
            *("" if share is None else f"{share:.2f}×" for share in (point.at_equal_work, point.at_equal_time)),
        )
        for point in source.points
    ]
    return (
        f"Work and times are shares of dense. The last two columns are the error beside rainfusion's.\n"
        f"{table([heading, *rows])}"
    )


def _limits(limits: list[Held]) -> str:
    heading = ("max_error", "worst head", "worst 0.1% of rows", "error", "estimate", "work", "work of one sparsity")
    rows = [
        (
            f"{held.max_error:g}",
            *(f"{error / held.max_error:.2f}×" for error in (held.worst, held.tail)),
            *(f"{error:.3f}" for error in (held.error, held.estimate)),
            f"{held.work:.1%}",
            f"{held.uniform_work:.1%}, at {held.uniform_sparsity:.2f}",
        )
        for held in limits
    ]
    note = "Multiples are of the limit. The last column is the best that keeps 90% of the heads within 1.25×."
    return f"{note}\n{table([heading, *rows])}"


def _eight_bits(result: EightBits) -> str:
    return (
        f"8 bits alone err by {result.alone:.3f}, and by {result.worst:.3f} in the worst head. Under max_error "
        f"{result.max_error:g}\nthey raise the error from {result.error_at_full:.3f} to {result.error:.3f}, "
        f"which is estimated as {result.estimate:.3f}.\nThe worst head is then at "
        f"{result.worst_limited / result.max_error:.2f}× the limit, and the work is {result.work:.1%}."
    )
