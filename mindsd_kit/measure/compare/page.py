"""A comparison as one HTML page that needs no other file."""

import json
import math
import re
from collections.abc import Iterable
from html import escape
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from mindsd_kit.measure.compare import charts, pictures
from mindsd_kit.measure.compare.inspection import SAMPLE_ROWS, Inspector
from mindsd_kit.measure.compare.page_assets import PLAYER, STYLE
from mindsd_kit.measure.spacing import spread
from mindsd_kit.measure.wording import counted, decibels, one_line

if TYPE_CHECKING:
    from mindsd_kit.measure.compare.comparison import Comparison

MOST_FRAMES = 48
_MOST_MASKED_LAYERS = 4
_SMALL_SIDE = 256  # Up to here, every frame is stored without loss and shown with sharp pixels.


def render_page(
    result: "Comparison", inspector: Inspector, call: dict[str, Any], environment: dict[str, Any], fps: float
) -> str:
    _, frames, height, width, _ = result.dense.shape
    prompt = f"“{_text(call['prompt'], 400)}” · " if "prompt" in call else ""
    size = f"{counted(frames, 'frame')} of " * (frames > 1) + f"{width}×{height}"
    title = f"{_text(call['pipeline'])}, dense and patched"
    body = [
        f'<header><div class="brand">mindsd compare</div><h1>{title}</h1>',
        f"<p>{prompt}{size} · {_text(environment['devices'])}, {_text(environment['dtype'])}</p></header>",
        _nothing_sparse(result),
        _figures(result),
        _results(result, fps),
        _errors(inspector),
        _masks(inspector),
        _details(result, call, environment),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{STYLE}</style></head><body>\n" + "\n".join(body) + "\n</body></html>\n"
    )


def _text(value: object, limit: int = 2000) -> str:
    return escape(one_line(value, limit))


def _nothing_sparse(result: "Comparison") -> str:
    reasons = _text(", ".join(result.report.dense_calls))
    return "" if result.report.sparse_calls else f'<p class="warning">No call was sparse, because of: {reasons}.</p>'


def _figures(result: "Comparison") -> str:
    dense, patched, worst = result.dense_seconds, result.patched_seconds, result.worst_frame
    share = result.attention_share
    figures = [
        ("Denoising", f"{result.speed_up:.2f}×", f"{dense.denoising:.2f} s to {patched.denoising:.2f} s"),
        ("End to end", f"{result.total_speed_up:.2f}×", f"{dense.total:.2f} s to {patched.total:.2f} s"),
        ("Attention's share", "n/a" if share is None else f"{share:.0%}", "of dense denoising"),
        ("PSNR", decibels(result.psnr), "against dense"),
        ("SSIM", "n/a" if result.ssim is None else f"{result.ssim:.4f}", "1 is identical"),
        ("Worst frame", decibels(worst.psnr), f"frame {worst.frame}"),
    ]
    cards = "".join(f'<div class="figure">{name}<b>{value}</b>{note}</div>' for name, value, note in figures)
    return f'<div class="grid figures">{cards}</div>'


def _results(result: "Comparison", fps: float) -> str:
    sample, worst, _ = result.worst_frame
    dense, patched, scores = result.dense[sample], result.patched[sample], result.frame_psnr[sample].tolist()
    is_small = max(dense.shape[1:3]) <= _SMALL_SIDE

    def difference(frame: int) -> np.ndarray:
        return np.abs(patched[frame] - dense[frame]).mean(axis=-1)

    # One scale for all frames, which a few stray pixels do not set.
    top = max(float(np.quantile(difference(worst), 0.999)), 1 / 255)

    def views(frame: int) -> list[str]:
        three = (dense[frame], patched[frame], pictures.colour(difference(frame) / top, pictures.GLOW))
        return [pictures.data_uri(view, reduced=frame != worst and not is_small) for view in three]

    shown = sorted({*spread(range(len(dense)), MOST_FRAMES), worst})
    frames = [{"label": f"frame {n} · {decibels(scores[n])}", "pictures": views(n)} for n in shown]
    first = frames[shown.index(worst)]
    captions = ("", "", charts.legend(pictures.GLOW, "0", f"{top * 255:.0f} of 255"))
    panels = "".join(
        f'<figure><img alt="{name}" src="{source}"><figcaption><b>{name}</b>{caption}</figcaption></figure>'
        for name, source, caption in zip(("Dense", "Patched", "Difference"), first["pictures"], captions, strict=True)
    )
    notes = ["Both start from the same noise."]
    if len(result.dense) > 1:
        notes.append(f"Of {len(result.dense)} samples, this is number {sample}, which has the worst frame.")
    player = ""
    if len(dense) > 1:
        notes.append("The player opens on the worst frame.")
        if len(shown) < len(dense):
            notes.append(f"It holds {len(shown)} of the {len(dense)} frames.")
        if not is_small:
            notes.append("That frame is stored without loss, and the others are reduced.")
        player = (
            f'<div class="player" data-interval="{1000 / fps * len(dense) / len(shown):.1f}">'
            '<button type="button">Play</button><input type="range" aria-label="Frame" '
            f'autocomplete="off" max="{len(shown) - 1}" value="{shown.index(worst)}"><output>{first["label"]}</output>'
            f'</div><script id="frames" type="application/json">{json.dumps(frames)}</script><script>{PLAYER}</script>'
        )
        if math.isfinite(scores[worst]):
            player += f"<h3>PSNR by frame</h3>{charts.psnr_by_frame(scores, worst)}"
    grid = f'<div class="grid results{" small" * is_small}">{panels}</div>'
    return _section("Results", " ".join(notes), grid + player)


def _errors(inspector: Inspector) -> str:
    if not (cells := inspector.cells()):
        return ""
    top = max(1e-3, *(cell.error for cell in cells))
    models = list(dict.fromkeys(cell.layer.model for cell in cells))
    maps = []
    for model in models:
        own = [cell for cell in cells if cell.layer.model == model]
        where = f" in {_text(model)}" if len(models) > 1 else ""
        for name, palette, most, label in (
            ("error", pictures.WARM, top, f"{top:.3f}"),
            ("work", pictures.COOL, 1, "100%"),
        ):
            chart = charts.heat_map(own, inspector.steps, attrgetter(name), most, palette)
            maps.append(f"<div><h3>{name.title()}{where}{charts.legend(palette, '0', label)}</h3>{chart}</div>")
    worst = max(cells, key=attrgetter("error"))
    note = (
        f"The relative error of attention's output, on {SAMPLE_ROWS} exact rows of each head, and the arithmetic done, "
        "as a share of dense. Grey calls were dense or did not run. "
        f"The largest error is in layer {worst.layer.number}{'' if worst.step is None else f' at step {worst.step}'}."
    )
    return _section("Error by layer and step", note, f'<div class="grid maps">{"".join(maps)}</div>')


def _masks(inspector: Inspector) -> str:
    if not inspector.masks:
        return ""
    several_models = len({layer.model for layer in inspector.masks}) > 1
    figures = []
    for layer in spread(sorted(inspector.masks), _MOST_MASKED_LAYERS):
        for mask in inspector.masks[layer]:
            name = f"{_text(layer.model)}, layer" if several_models else "Layer"
            step = "" if mask.step is None else f", step {mask.step}"
            source = pictures.data_uri(pictures.colour(mask.density, pictures.INK))
            figures.append(
                f'<figure><img alt="Block mask" src="{source}"><figcaption>'
                f"<b>{name} {layer.number}, head {mask.head}{step}</b><br>{mask.kept:.0%} kept, error {mask.error:.3f}"
                f"<br>{mask.blocks[0]}×{mask.blocks[1]} blocks of {mask.block_size[0]}×{mask.block_size[1]}"
                "</figcaption></figure>"
            )
    note = (
        "Blue blocks are computed exactly. Queries run down and keys across, in the order that the method gave that "
        "head's tokens. A few layers are shown, with their heads from the sparsest to the densest."
    )
    return _section("Block masks", note, f'<div class="masks">{"".join(figures)}</div>')


def _details(result: "Comparison", call: dict[str, Any], environment: dict[str, Any]) -> str:
    def facts(title: str, rows: Iterable[tuple[str, object]]) -> str:
        items = "".join(f"<dt>{_text(name)}</dt><dd>{_text(value)}</dd>" for name, value in rows if value is not None)
        return f"<h3>{title}</h3><dl>{items}</dl>"

    report = re.findall(r"^( *\S.*?) {2,}(.*)$", str(result.report), re.MULTILINE)
    config = yaml.safe_dump(result.report.config.to_dict(), sort_keys=False)
    columns = (
        facts("Report", report) + facts("Call", call.items()),
        f"<h3>Config</h3><pre>{escape(config)}</pre>",
        facts("Machine", environment.items()),
    )
    note = f"Each side was timed once. Warm-up and inspection took {result.warm_up_seconds:.1f} s, and are not counted."
    return _section("Details", note, f'<div class="grid details">{"".join(f"<div>{c}</div>" for c in columns)}</div>')


def _section(title: str, note: str, content: str) -> str:
    return f"<section><h2>{title}</h2><p>{note}</p>{content}</section>"
