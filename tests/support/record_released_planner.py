"""Records the launches of the planner that was timed on an H200, for tests/evaluate/test_cost.py.

Usage: `python tests/support/record_released_planner.py CHECKOUT`, with a checkout of commit b27c8dd.
"""

import gzip
import json
import math
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests/evaluate/data/released_planner.json.gz"
GRIDS = {(13, 30, 45): 24, (21, 30, 52): 12, (21, 45, 80): 40, (33, 45, 80): 24}  # with their heads


def record(checkout):
    sys.path.insert(0, checkout)
    import mindsd_kit.evaluate

    mindsd_kit.evaluate.__path__.append(str(ROOT / "mindsd_kit/measure"))  # That commit has no counter.
    from mindsd_kit.layers.masks.adaptive import groups_of
    from mindsd_kit.layers.masks.methods import plan_blocks

    from mindsd_kit.evaluate.cost.counting import Counting
    from mindsd_kit.layout import Span, TokenLayout

    traces = {}
    for grid, heads in GRIDS.items():
        q, k, v = torch.empty(3, 1, math.prod(grid), heads, 128, dtype=torch.bfloat16, device="meta").transpose(2, 3)
        call = ("auto", q, k, TokenLayout((Span.of_grid(grid),)), 0.8, None, 128**-0.5)
        settings = {"v": v, "max_error": 0.1, "backend": "triton"}
        with Counting():  # Fills the caches.
            groups = groups_of(plan_blocks(*call, **settings))
        for name, earlier in (("anew", None), ("kept", groups)):
            with Counting() as counted:
                plan_blocks(*call, **settings, earlier=earlier)
            traces[f"{q.shape[2]}x{heads} {name}"] = counted.launches
    RECORD.write_bytes(gzip.compress(json.dumps(traces).encode(), mtime=0))


if __name__ == "__main__":
    record(sys.argv[1])
