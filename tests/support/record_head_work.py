"""Writes tests/patching/head_work.json: `python -m tests.support.record_head_work CLIP...`. It takes minutes.

Each head has the share of blocks that it keeps, which is what dealing goes by, and its share of the dense work.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import dinov2
from benchmarks import vjepa2 as video
from mindsd_kit import patch
from mindsd_kit.demo.pipeline import load_demo_pipeline

LIMIT, STEPS_BETWEEN_DEALS = 0.1, 1  # as in the demo's 16 steps


def of_heads(plan, q, k):
    for head in range(q.shape[1]):
        mask = plan.block_mask[:, head : head + 1]
        computed, dense = replace(plan, block_mask=mask).work(q[:, :1], k[:, :1]).tolist()
        yield round(float(mask.float().mean()), 3), round(computed / dense, 3)


def of_captures(captures):
    return [head for each in captures for head in of_heads(each.plan("adaptive", 1, max_error=LIMIT), each.q, each.k)]


def of_demo():
    """The blocks that a head kept at the last deal, beside its work now."""
    pipe, seen = load_demo_pipeline(), {}
    handle = patch(pipe, "balanced", sparsity=1, max_error=LIMIT, min_tokens=0)
    handle._patch.listener = lambda call: seen.setdefault(
        (call.layer.number, call.step.number), list(of_heads(call.plan, call.q, call.k))
    )
    pipe("a red circle moving right", generator=torch.Generator().manual_seed(0))
    pairs = [(seen.get((layer, step - STEPS_BETWEEN_DEALS)), now) for (layer, step), now in seen.items()]
    return [(old[0], new[1]) for before, now in pairs if before for old, new in zip(before, now, strict=True)]


if __name__ == "__main__":
    cpu = torch.device("cpu")
    with torch.no_grad():
        clips = [each for path in sys.argv[1:] for each in video.from_clip(video.read_clip(Path(path)), cpu, print)]
        photos = dinov2.from_photos(dinov2.load_vision_model(), dinov2.sample_photos(), cpu, torch.float32)
        heads = {"V-JEPA 2": of_captures(clips), "DINOv2": of_captures(photos), "The demo model": of_demo()}
    (Path(__file__).parents[1] / "patching/head_work.json").write_text(json.dumps(heads, separators=(",", ":")) + "\n")
