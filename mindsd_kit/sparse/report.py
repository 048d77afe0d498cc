"""What happened in one generation."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any, NamedTuple, TypeVar

import torch

import mindsd_kit
from mindsd_kit.config import Config
from mindsd_kit.config.schema import PRECISIONS
from mindsd_kit.sparse.schedule import Layer


class LayerError(NamedTuple):
    model: str
    layer: int
    error: float  # the mean over its calls, samples and heads


class HeadError(NamedTuple):
    model: str
    layer: int
    head: int | None  # None where the heads are divided among ranks
    error: float  # in its worst call and sample


_Error = TypeVar("_Error", LayerError, HeadError)
STAGES = ("encode", "denoise", "decode")
NOT_FINITE = "the error is unknown, because attention met NaN or infinity"


@dataclass(frozen=True)
class Report:
    """The passes and self-attention calls of one generation. Prints as one line and a short table."""

    sparse_calls: int
    dense_calls: dict[str, int]  # reason → count
    backend: str | None  # None when no call was sparse
    work: float | None  # arithmetic of the sparse calls, as a share of dense
    error: float | None  # estimated relative error of the attention outputs: the mean over calls with a limit
    worst_layer: LayerError | None
    notes: tuple[str, ...]
    config: Config = field(repr=False)
    # Step numbers, from 0. They start again in each window, and are left out where the step is not known.
    computed_steps: tuple[int, ...] = ()
    cached_steps: tuple[int, ...] = ()
    precision: str = "full"  # what self-attention ran in: "full", "8bit" or "full+8bit"
    worst_head: HeadError | None = None
    cache_psnr: float | None = None  # the estimated PSNR of the final latents against uncached ones, in dB
    passes_asked: int = 0  # calls of the denoiser by the pipeline
    passes_run: int = 0  # those that no cache cut short
    _cached_calls: int = field(default=0, repr=False)  # of self-attention, which a cache has saved
    # Of a patched pipeline's whole call. It differs from run to run, so equal reports need not share it.
    seconds_by_stage: dict[str, float] | None = field(default=None, compare=False)
    _details: dict[str, str] = field(default_factory=dict, repr=False)  # the numbers behind a reason in `dense_calls`

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with the resolved config and the versions in use."""
        return {
            **{key: value for key, value in vars(self).items() if not key.startswith("_")},
            "dense_calls": dict(self.dense_calls),
            "error": _number(self.error),
            "worst_layer": _plain(self.worst_layer),
            "worst_head": _plain(self.worst_head),
            "notes": list(self.notes),
            "computed_steps": list(self.computed_steps),
            "cached_steps": list(self.cached_steps),
            "config": self.config.to_dict(),
            "versions": versions(),
        }

    def summary(self) -> str:
        """The first printed line."""
        parts = [f"{self.passes_run} of {self.passes_asked} passes ran"] if self.passes_asked else []
        dense = sum(self.dense_calls.values())
        if calls := self.sparse_calls + dense + self._cached_calls:
            parts.append(f"{(self.sparse_calls * (self.work or 0) + dense) / calls:.0%} of all attention was computed")
        elif self.passes_asked:  # A model of no known family has dense attention, which is not counted.
            parts.append(f"{self.passes_run / self.passes_asked:.0%} of all attention was computed")
        if self.cache_psnr is not None:
            parts.append(f"the cache's estimated PSNR is {self.cache_psnr:.0f} dB")
        elif self.passes_run < self.passes_asked:
            parts.append("the cache's cost was not estimated")
        return f"{'; '.join(parts) or 'No attention call was counted'}."

    def rows(self) -> list[tuple[str, str]]:
        """The printed table, as labels and values."""
        rows = [("sparse calls", str(self.sparse_calls)), ("dense calls", str(sum(self.dense_calls.values())))]
        rows += [(f"  {reason}", f"{count}{self._detail(reason)}") for reason, count in self.dense_calls.items()]
        rows += [
            ("back end", self.backend or "none"),
            ("work", "no sparse calls" if self.work is None else f"{self.work:.1%} of dense, in the sparse calls"),
            ("attention error", "not estimated" if self.error is None else f"{self.error:.3f} (estimated)"),
        ]
        if worst := self.worst_layer:
            rows.append(("worst layer", f"{worst.error:.3f} in layer {worst.layer} of {worst.model}"))
        if head := self.worst_head:
            which = "" if head.head is None else f"head {head.head} of "
            rows.append(("worst head", f"{head.error:.3f} in {which}layer {head.layer} of {head.model}"))
        if self.precision != "full" or self.config.precision != "full":
            rows.append(("precision", self.precision))
        if self.cached_steps or self.config.cache is not None:
            rows += [("computed steps", _listed(self.computed_steps)), ("cached steps", _listed(self.cached_steps))]
        if stages := self.seconds_by_stage:
            rows.append(("time", ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in stages.items())))
        return rows + [("note", note) for note in self.notes]

    def why_dense(self) -> str:
        """The reasons for the dense calls, on one line."""
        return ", ".join(f"{reason} in {n} calls{self._detail(reason)}" for reason, n in self.dense_calls.items())

    def _detail(self, reason: str) -> str:
        return f" ({self._details[reason]})" if reason in self._details else ""

    def __str__(self) -> str:
        rows = self.rows()
        width = max(len(label) for label, _ in rows)
        return "\n".join([self.summary(), *(f"{label:<{width}}  {value}" for label, value in rows)])


def _number(error: float | None) -> float | None:
    """JSON has no NaN."""
    return error if error is not None and math.isfinite(error) else None


def _plain(worst: LayerError | HeadError | None) -> dict[str, Any] | None:
    return worst and {**worst._asdict(), "error": _number(worst.error)}


def _listed(steps: tuple[int, ...]) -> str:
    """Such as `5 (0-2, 4, 6)`."""
    runs = [[step for _, step in run] for _, run in itertools.groupby(enumerate(steps), lambda x: x[1] - x[0])]
    ranges = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{len(steps)} ({ranges})" if steps else "0"


def _joined_precisions(names: Iterable[str]) -> str:
    return "+".join(sorted(set(names), key=PRECISIONS.index)) or "full"


def combine_ranks(reports: list[Report]) -> Report:
    """Each rank has an equal share of the heads of every call, so counts are not added up, and work is averaged."""
    dense: Counter[str] = Counter()
    for report in reports:
        dense |= Counter(report.dense_calls)
    works = [report.work for report in reports if report.work is not None]
    errors = [report.error for report in reports if report.error is not None]
    return replace(
        reports[0],
        sparse_calls=min(report.sparse_calls for report in reports),
        dense_calls=dict(dense),
        backend="+".join(dict.fromkeys(report.backend for report in reports if report.backend)) or None,
        precision=_joined_precisions(name for report in reports for name in report.precision.split("+")),
        work=sum(works) / len(works) if works else None,
        error=sum(errors) / len(errors) if errors else None,
        worst_layer=_worst(report.worst_layer for report in reports if report.worst_layer),
        worst_head=_worst(report.worst_head._replace(head=None) for report in reports if report.worst_head),
        notes=(*dict.fromkeys(note for report in reports for note in report.notes), f"covers {len(reports)} ranks"),
    )


def _worst(errors: Iterable[_Error]) -> _Error | None:
    return max(errors, key=lambda each: (math.isnan(each.error), each.error), default=None)


def versions() -> dict[str, str]:
    """Of the packages that matter, where they are installed."""
    found = {"mindsd_kit": mindsd_kit.__version__, "torch": str(torch.__version__)}
    for package in ("diffusers", "transformers", "triton", "torch_npu"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


@dataclass
class Tally:
    """Running counts. Work and errors stay on their device until a report asks for them."""

    backends: Counter[str] = field(default_factory=Counter)
    dense_calls: Counter[str] = field(default_factory=Counter)
    precisions: Counter[str] = field(default_factory=Counter)  # Calls that it does not count ran in full.
    steps: dict[tuple[int, int], bool | None] = field(default_factory=dict)  # (window, step) → whether it was cached
    passes: int = 0
    cached_passes: int = 0
    cached_calls: int = 0
    work: dict[torch.device, torch.Tensor] = field(default_factory=dict)
    # Each head's sum and highest, by layer, device and shape.
    errors: dict[tuple[Layer, torch.device, torch.Size], tuple[torch.Tensor, torch.Tensor]] = field(
        default_factory=dict
    )
    estimates: Counter[Layer] = field(default_factory=Counter)
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    rules_used: set[int] = field(default_factory=set)
    longest_too_short: tuple[int, int] = (0, 0)  # its tokens, and the `min_tokens` that it missed
    warned: bool = False

    def add_sparse(self, backend: str, work: torch.Tensor, layer: Layer, error: torch.Tensor | None) -> None:
        self.backends[backend] += 1
        self.work[work.device] = work + self.work.get(work.device, 0)
        if error is not None:
            key = layer, error.device, error.shape
            known = self.errors.get(key)
            self.errors[key] = (error, error) if known is None else (known[0] + error, known[1].maximum(error))
            self.estimates[layer] += 1

    def report(self, config: Config) -> Report:
        computed, dense = (sum(int(pair[part]) for pair in self.work.values()) for part in (0, 1))
        unused = [index for index in range(len(config.rules)) if index not in self.rules_used]
        ran = self.backends.total() + self.dense_calls.total()
        precisions = self.precisions + Counter(full=max(ran - self.precisions.total(), 0))
        sums, heads = dict.fromkeys(self.estimates, 0.0), []
        for (layer, *_), (total, highest) in self.errors.items():
            sums[layer] += float(total.mean())
            heads += [HeadError(*layer[:2], *each) for each in enumerate(highest.amax(dim=0).tolist())]
        return Report(
            sparse_calls=self.backends.total(),
            dense_calls=dict(self.dense_calls),
            backend="+".join(self.backends) or None,
            work=computed / dense if dense else None,
            error=sum(sums.values()) / self.estimates.total() if sums else None,
            worst_layer=_worst(LayerError(*layer[:2], total / self.estimates[layer]) for layer, total in sums.items()),
            worst_head=_worst(heads),
            notes=(
                *([] if math.isfinite(sum(sums.values())) else [NOT_FINITE]),
                *(note for note in self.notes if note not in self.dense_calls),
                *(f"rules[{index}] selected no call" for index in unused if ran),
            ),
            config=config,
            computed_steps=tuple(step for (_, step), is_cached in self.steps.items() if not is_cached),
            cached_steps=tuple(step for (_, step), is_cached in self.steps.items() if is_cached),
            precision=_joined_precisions(precisions),
            passes_asked=self.passes,
            passes_run=self.passes - self.cached_passes,
            _cached_calls=self.cached_calls,
            _details={"min_tokens": "{:,} tokens; sparse attention starts at {:,}".format(*self.longest_too_short)},
        )
