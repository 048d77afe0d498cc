"""What `compare` found."""

import math
import numbers
import os
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mindsd_kit.errors import ArgumentError, brief
from mindsd_kit.evaluate.compare.inspection import Inspector
from mindsd_kit.evaluate.compare.page import build_player, render_page
from mindsd_kit.evaluate.pass_times import Passes, ceiling, spread_warning, summarise
from mindsd_kit.evaluate.runner import Seconds
from mindsd_kit.evaluate.wording import closeness, decibels, factors, json_ready, one_line, table
from mindsd_kit.generation.io.output_files import save_text
from mindsd_kit.sparse.report import Report

_NOISE = 1.05  # Attention's share is itself a timing.
_STAGES = ("encode the prompt and inputs", "denoise", "decode the result", "whole request")
_RUNS = {"rehearsal": "original, warming up", "dense": "original", "patched": "patched"}


class WorstFrame(NamedTuple):
    sample: int
    frame: int
    psnr: float


@dataclass(frozen=True, eq=False)
class Comparison:
    """A patched generation beside the dense one. Prints as a short table."""

    name: str  # of the config
    psnr: float  # dB; infinite if the results are identical
    ssim: float | None  # None for pictures smaller than its window
    dense_seconds: Seconds
    patched_seconds: Seconds
    speed_up_range: tuple[float, float]  # with the passes at the quartiles of their kinds
    warm_up_seconds: float
    attention_share: float | None  # of the dense model's time; None if its kernel could not be seen
    report: Report
    frame_psnr: np.ndarray = field(repr=False)  # [samples, frames]
    dense: np.ndarray = field(repr=False)  # [samples, frames, height, width, channels], from 0 to 1
    patched: np.ndarray = field(repr=False)
    _passes: dict[str, Passes] = field(repr=False)  # of each run
    _inspector: Inspector = field(repr=False)
    _call: dict[str, Any] = field(repr=False)
    _environment: dict[str, Any] = field(repr=False)

    @property
    def speed_up(self) -> float:
        """Of denoising."""
        return self.dense_seconds.denoising / self.patched_seconds.denoising

    @property
    def total_speed_up(self) -> float:
        """End to end, with encoding and decoding."""
        return self.dense_seconds.total / self.patched_seconds.total

    @property
    def seconds_by_stage(self) -> dict[str, dict[str, float]]:
        """For "dense" and for "patched", the seconds of "encode", "denoise" and "decode"."""
        return {"dense": self.dense_seconds.by_stage(), "patched": self.patched_seconds.by_stage()}

    @property
    def worst_frame(self) -> WorstFrame:
        sample, frame = divmod(int(self.frame_psnr.argmin()), self.frame_psnr.shape[1])
        return WorstFrame(sample, frame, float(self.frame_psnr[sample, frame]))

    @property
    def attention_error(self) -> float | None:
        """The mean relative error of the sparse calls, on exact sample rows. None if there were none."""
        cells = self._inspector.cells()
        return statistics.fmean(cell.error for cell in cells) if cells else None

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the speed-up."""
        doubts = spread_warning(*self.speed_up_range)
        if self.attention_share and self.report.precision == "full" and not self.report.config.compile:
            most = ceiling(self._passes["dense"], self._passes["patched"], self.attention_share)
            if self.speed_up > _NOISE * most:
                doubts.append(f"the work saved explains only {most:.2f}×, so measure again on an idle machine")
        return doubts

    def save(self, path: str | os.PathLike[str], *, fps: float = 16, overwrite: bool = False) -> None:
        """Write the comparison as one self-contained HTML page, which plays a video at `fps` frames a second."""
        Comparisons([self]).save(path, fps=fps, overwrite=overwrite)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, which has no infinity: the PSNR of identical pictures is None."""
        by_layer_and_step = [
            {"model": c.layer.model, "layer": c.layer.number, "step": c.step, "error": c.error, "work": c.work}
            for c in self._inspector.cells()
        ]
        return json_ready(
            {
                "name": self.name,
                "speed_up": self.speed_up,
                "speed_up_range": self.speed_up_range,
                "warnings": self.warnings,
                "passes": {run: [row._asdict() for row in summarise(passes)] for run, passes in self._passes.items()},
                "total_speed_up": self.total_speed_up,
                "dense_seconds": asdict(self.dense_seconds),
                "patched_seconds": asdict(self.patched_seconds),
                "seconds_by_stage": self.seconds_by_stage,
                "warm_up_seconds": self.warm_up_seconds,
                "attention_share": self.attention_share,
                "identical": math.isinf(self.psnr),
                "psnr": self.psnr,
                "ssim": self.ssim,
                "worst_frame": self.worst_frame._asdict(),
                "frame_psnr": self.frame_psnr.tolist(),
                "attention_error": self.attention_error,
                "by_layer_and_step": by_layer_and_step,
                "call": self._call,
                "environment": self._environment,
                "report": self.report.to_dict(),
            }
        )

    def __str__(self) -> str:
        dense, patched, worst, share = self.dense_seconds, self.patched_seconds, self.worst_frame, self.attention_share
        sample = f" of sample {worst.sample}" if len(self.dense) > 1 else ""
        error = self.attention_error
        rows = [
            ("speed-up, denoising", f"{self.speed_up:.2f}× ({dense.denoising:.2f} s to {patched.denoising:.2f} s)"),
            ("  likely range", factors(*self.speed_up_range)),
            ("speed-up, end to end", f"{self.total_speed_up:.2f}× ({dense.total:.2f} s to {patched.total:.2f} s)"),
            ("warm-up", f"{self.warm_up_seconds:.2f} s, not counted"),
            ("attention's share", "not measurable" if share is None else f"{share:.0%} of dense denoising"),
            ("PSNR", decibels(self.psnr)),
            ("SSIM", "the picture is too small" if self.ssim is None else f"{self.ssim:.4f}"),
            ("worst frame", f"{decibels(worst.psnr)}, frame {worst.frame}{sample}"),
            ("attention error", "none: attention was not sparse" if error is None else f"{error:.3f}, on a sample"),
            *(("warning", warning) for warning in self.warnings),
        ]
        tables = (table(rows), table(self._stage_table()), table(self._pass_table()))
        return "\n\n".join([self._verdict(), *tables, str(self.report)])

    def _verdict(self) -> str:
        """Speed and quality in plain words."""
        gain = self.total_speed_up
        times = f"{self.patched_seconds.total:.1f} s against {self.dense_seconds.total:.1f} s"
        if gain > _NOISE:
            speed = f"{gain:.2f}× as fast as the original"
        else:
            speed = "slower than the original" if gain < 1 / _NOISE else "no faster than the original"
        quality = "" if self.psnr == math.inf else f", at a PSNR of {decibels(self.psnr)}"
        caution = " The timing is uncertain; see the warning." * bool(self.warnings)
        return f"The whole request is {speed} ({times}){quality}. {closeness(self.psnr)}{caution}"

    def _stage_table(self) -> list[tuple[str, ...]]:
        runs = (self.dense_seconds, self.patched_seconds)
        dense, patched = ([*seconds.by_stage().values(), seconds.total] for seconds in runs)
        rows: list[tuple[str, ...]] = [("stage", "original", "patched", "speed-up")]
        for name, before, after in zip(_STAGES, dense, patched, strict=True):
            is_measurable = min(before, after) >= 0.005
            rows.append((name, f"{before:.2f} s", f"{after:.2f} s", f"{before / after:.2f}×" if is_measurable else ""))
        return rows

    def _pass_table(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("run", "model calls", "count", "typical time", "the middle half took")]
        for run, passes in self._passes.items():
            for kind, count, low, median, high in summarise(passes):
                rows.append((_RUNS[run], kind, str(count), f"{median:.3g} s", f"{low:.3g} to {high:.3g} s"))
        return rows


class Comparisons(tuple[Comparison, ...]):
    """Several configs beside one dense generation."""

    def save(self, path: str | os.PathLike[str], *, fps: float = 16, overwrite: bool = False) -> None:
        """Write them all onto one page."""
        if not isinstance(fps, numbers.Real) or not 1 <= fps <= 240:
            raise ArgumentError(f"fps={brief(fps)} must be a number from 1 to 240")
        samples = [(each, each.worst_frame.sample) for each in self]
        page = render_page(
            results=self,
            overview=self._overview(),
            verdicts=[each._verdict() for each in self],
            clips=[build_player(each.dense[n], each.patched[n], each.frame_psnr[n]) for each, n in samples],
            inspectors=[each._inspector for each in self],
            stage_tables=[each._stage_table() for each in self],
            pass_tables=[each._pass_table() for each in self],
            call=self[0]._call,
            machine=self[0]._environment,
            fps=fps,
        )
        save_text(path, page, overwrite)

    def to_dict(self) -> dict[str, Any]:
        return {"comparisons": [each.to_dict() for each in self]}

    def __str__(self) -> str:
        return "\n\n".join([*(f"== {one_line(each.name)}\n{each}" for each in self), table(self._overview())])

    def _overview(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("config", "denoising", "likely range", "end to end", "PSNR", "worst frame")]
        for each in self:
            spread = factors(*each.speed_up_range) + ", uncertain" * bool(each.warnings)
            speeds = (f"{each.speed_up:.2f}×", spread, f"{each.total_speed_up:.2f}×")
            rows.append((one_line(each.name), *speeds, decibels(each.psnr), decibels(each.worst_frame.psnr)))
        return rows
