"""What `tune` found, as a summary, as JSON and as commented YAML."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mindsd_kit.config import Config
from mindsd_kit.config.yaml_file import yaml_text
from mindsd_kit.evaluate.pass_times import spread_warning
from mindsd_kit.evaluate.tune.search import LEAST_SPEED_UP, Outcome, Search, Trial, speed_up
from mindsd_kit.evaluate.tune.space import Point
from mindsd_kit.evaluate.wording import closeness, counted, decibels, factors, json_ready, one_line, table
from mindsd_kit.generation.io.output_files import save_text

_MEANINGS = {
    "method": "how blocks are chosen",
    "sparsity": "the share of key blocks skipped; with max_error, the most that a head may skip",
    "max_error": "each head skips only what keeps its relative error below this; null is no limit",
    "dense_first_steps": "early steps that stay exact",
    "dense_last_steps": "late steps that stay exact",
    "dense_first_layers": "early layers that stay exact",
    "cache": "which steps reuse earlier ones; null is no cache",
    "precision": "of self-attention",
}


def explain(search: Search, winner: Point, target: float) -> Iterator[str]:
    """Why this config, and not its nearest rivals."""
    compared = [trial for trial in search.trials if trial.call == search.hardest and trial.psnr < math.inf]
    own = next(trial for trial in compared if trial.point == winner)
    bar = min(search.bar, own.psnr)
    yield (
        f"Of {counted(len(compared), 'config')} tried on example {search.hardest + 1}, the hardest, "
        f"this is the fastest that reached {bar:.1f} dB."
    )
    if bar > target + 0.05:
        yield f"That is {bar - target:.1f} dB above the target, as a margin for other prompts."
    faster = max((trial for trial in compared if trial.seconds < own.seconds), key=lambda t: t.psnr, default=None)
    closer = min((t for t in compared if t.psnr > own.psnr and t.seconds > 0), key=lambda t: t.seconds, default=None)
    for name, trial in (("It", own), ("The best faster config", faster), ("The fastest better config", closer)):
        if trial is not None:
            settings = f" ({trial.point})" * (trial is not own)
            yield f"{name} gave {decibels(trial.psnr)} there, in {trial.seconds:.2f} s{settings}."


@dataclass(frozen=True)
class Tuning:
    """The result of a search. Prints as a short table. Unless the target was `met`, `config` is dense."""

    outcome: Outcome
    config: Config
    target: float
    budget: int
    notes: tuple[str, ...]
    _pipeline: str = field(repr=False)
    _environment: dict[str, Any] = field(repr=False)
    generations: int = 0
    reasons: tuple[str, ...] = ()  # for choosing this config
    _calls: tuple[dict[str, Any], ...] = field(default=(), repr=False)
    _trials: tuple[Trial, ...] = field(default=(), repr=False)
    _winner: Point | None = field(default=None, repr=False)

    @property
    def met(self) -> bool:
        return self.outcome == "met"

    @property
    def speed_up(self) -> float | None:
        """Of denoising, on the calls that were held out."""
        return speed_up(self._trials_of(self._winner)) if self.met else None

    @property
    def speed_up_range(self) -> tuple[float, float] | None:
        """With the passes at the quartiles of their kinds, on the worst and the best of those calls."""
        checks = [trial for trial in self._trials_of(self._winner) if trial.is_check]
        ends = [speed_up([trial]) * factor for trial in checks for factor in trial.spread]
        return (min(ends), max(ends)) if ends else None

    @property
    def warnings(self) -> list[str]:
        return spread_warning(*self.speed_up_range) if self.speed_up_range else []

    @property
    def psnr(self) -> float | None:
        """The lowest on the calls of the search."""
        return min((trial.psnr for trial in self._trials_of(self._winner) if not trial.is_check), default=None)

    @property
    def check_psnr(self) -> float | None:
        """The lowest on the calls that were held out."""
        return min((trial.psnr for trial in self._trials_of(self._winner) if trial.is_check), default=None)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the config as YAML, with what was measured in comments."""
        save_text(path, "\n".join([*self._yaml_heading(), *self._yaml_keys(), ""]), overwrite)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, which has no infinity: the PSNR of an identical result is None."""
        names = ("outcome", "met", "target", "speed_up", "psnr", "check_psnr", "generations", "budget", "notes")
        return json_ready(
            {
                **{name: getattr(self, name) for name in (*names, "speed_up_range", "warnings", "reasons")},
                "message": self._verdict(),
                "config": self.config.to_dict(),
                "calls": self._calls,
                "trials": [{**trial._asdict(), "point": trial.point._asdict()} for trial in self._trials],
                "environment": self._environment,
            }
        )

    def __str__(self) -> str:
        config = [("config", str(self._winner))] if self.met else []
        return f"{self._verdict()}\n{table([*config, *self._rows()])}"

    def _trials_of(self, point: Point | None) -> list[Trial]:
        return [trial for trial in self._trials if trial.point == point]

    def _verdict(self) -> str:
        target = f"{self.target:g} dB"
        if self.outcome == "met":
            return f"The target of {target} is met, and denoising is {self.speed_up:.2f}× as fast as the original."
        if self.outcome == "missed":
            lowest = [min(trial.psnr for trial in self._trials_of(each.point)) for each in self._trials]
            best = max(score for score in lowest if score < math.inf)
            return (
                f"The target of {target} cannot be met: the closest config that skipped anything reached "
                f"{best:.1f} dB. Lower the target, or raise the budget."
            )
        if self.outcome == "unconfirmed":
            return (
                f"The target of {target} is not met: some faster configs reached it during the search, but none did "
                "on new examples. Lower the target, or raise the budget."
            )
        if all(trial.psnr == math.inf for trial in self._trials):
            return "Nothing is faster than dense: no config skipped anything. Tune at a larger size or with more steps."
        return (
            f"Nothing is faster than dense: no config that reached {target} gained {LEAST_SPEED_UP - 1:.0%} or more. "
            "Lower the target, or tune at a larger size."
        )

    def _rows(self) -> Iterator[tuple[str, str]]:
        if self._trials:
            yield "target", f"A PSNR of {self.target:g} dB against the original. {closeness(self.target)}"
        yield from (("why" * (index == 0), reason) for index, reason in enumerate(self.reasons))
        if self.speed_up_range:
            yield "likely speed-up", factors(*self.speed_up_range)
        for label, is_check in (("during the search", False), ("on new examples", True)):
            if scores := [trial.psnr for trial in self._trials_of(self._winner) if trial.is_check == is_check]:
                yield label, f"{decibels(min(scores))} or more on {counted(len(scores), 'example')}"
        if failed := sum(trial.is_check and trial.psnr < self.target for trial in self._trials):
            yield "failed checks", f"{counted(failed, 'earlier config')} fell short on a new example"
        yield "generations", f"{self.generations} of the {self.budget} allowed"
        yield from (("warning", warning) for warning in self.warnings)
        yield from (("note", note) for note in self.notes)

    def _yaml_heading(self) -> Iterator[str]:
        facts = self._environment
        lines = [
            f"Tuned by mindsd-kit {facts['mindsd_kit']} for {self._pipeline}: {facts['devices']}, {facts['dtype']}.",
            self._verdict(),
            *table(list(self._rows())).split("\n"),
        ]
        for trial in sorted(self._trials_of(self._winner), key=lambda trial: trial.call):
            call = ", ".join(f"{name}={one_line(value, 60)}" for name, value in self._calls[trial.call].items())
            lines.append(f"  example {trial.call + 1}{', new' * trial.is_check}: {decibels(trial.psnr)} with {call}")
        lines.append("Other prompts may fall short. Tune again for another model, size, step count or device.")
        return (f"# {one_line(line)}" for line in lines)

    def _yaml_keys(self) -> Iterator[str]:
        defaults = Config().to_dict()
        for key, value in self.config.to_dict().items():
            first, *nested = yaml_text({key: value}).splitlines()
            matters = key in _MEANINGS and (self.config.method != "dense" or key in ("cache", "precision"))
            if matters or key == "version" or value != defaults[key]:
                yield f"{first:<24}  # {_MEANINGS[key]}" if key in _MEANINGS else first
                yield from nested
