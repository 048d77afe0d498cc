"""The comparison page, which needs no other file. Its layout is in templates/."""

import math
from typing import Any, NamedTuple

import jinja2
import numpy as np

from mindsd_kit.config.yaml_file import yaml_text
from mindsd_kit.evaluate.compare import pictures
from mindsd_kit.evaluate.compare.inspection import SAMPLE_ROWS
from mindsd_kit.evaluate.spacing import spread
from mindsd_kit.evaluate.wording import decibels, one_line

MOST_FRAMES = 48
_MOST_LABELS = 12
_SMALL_SIDE = 256  # Up to here, every frame is stored without loss and shown with sharp pixels.


class Player(NamedTuple):
    frames: list[dict[str, Any]]  # each with a label, and the dense, patched and difference pictures
    opening: int
    top: float  # the difference that has the brightest colour
    is_small: bool


def build_player(dense: np.ndarray, patched: np.ndarray, scores: np.ndarray) -> Player:
    worst, is_small = int(scores.argmin()), max(dense.shape[1:3]) <= _SMALL_SIDE

    def difference(frame: int) -> np.ndarray:
        return np.abs(patched[frame] - dense[frame]).mean(axis=-1)

    # One scale for all frames, which a few stray pixels do not set.
    top = max(float(np.quantile(difference(worst), 0.999)), 1 / 255)

    def views(frame: int) -> list[str]:
        three = (dense[frame], patched[frame], pictures.colour(difference(frame) / top, pictures.GLOW))
        return [pictures.data_uri(view, reduced=frame != worst and not is_small) for view in three]

    shown = sorted({*spread(range(len(dense)), MOST_FRAMES), worst})
    frames = [{"label": f"frame {n} · {decibels(scores[n])}", "pictures": views(n)} for n in shown]
    return Player(frames, shown.index(worst), top, is_small)


def render_page(**contents: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(text=one_line, decibels=decibels, yaml=yaml_text, percent="{:.0%}".format)
    templates.globals.update(
        vars(pictures),
        SAMPLE_ROWS=SAMPLE_ROWS,
        infinity=math.inf,
        spread=spread,
        labelled=lambda count: range(0, count, max(1, math.ceil(count / _MOST_LABELS))),
    )
    return templates.get_template("page.html").render(contents)
