"""After calibrating, a patched Wan block beside the stock one, and beside forcing sparse and dense attention."""

import copy
import functools
import os
import random
import statistics
import tempfile
import time
from typing import Annotated, Any
from unittest import mock

import torch
import typer

from mindsd_kit import patch
from mindsd_kit.evaluate.bench import models
from mindsd_kit.evaluate.calibrate import CallSize, calibrate
from mindsd_kit.evaluate.timing import without_warnings
from mindsd_kit.evaluate.wording import table
from mindsd_kit.kernels import profile
from mindsd_kit.kernels.profile import clock
from mindsd_kit.loading import devices

_PRESETS = ("quality", "balanced", "fast")
_ALL_SPARSE = {"dense_first_steps": 0, "dense_first_layers": 0}  # The presets' dense parts would only hide a loss.


@torch.no_grad()
def main(
    tokens: Annotated[list[int], typer.Option()],
    heads: int = 12,
    steps: int = 4,
    seconds: Annotated[float, typer.Option(help="Generations are repeated for this long at each length.")] = 5,
    device: str = "auto",
    cpu_time: Annotated[
        bool, typer.Option(help="Count this process's CPU time, for one thread on busy cores.")
    ] = False,
) -> None:
    place = devices.pick_device(device)
    dtype, folder = devices.pick_dtype("auto", place), tempfile.TemporaryDirectory()
    os.environ["MINDSD_CACHE_DIR"] = folder.name
    if cpu_time:
        mock.patch.object(clock, "perf_counter", time.process_time).start()
    block = models.Model("", 0, 1, heads, functools.partial(models.wan, ffn_per_head=8960 / 12, blocks=1))
    rows: list[tuple[str, ...]] = [
        ("tokens", "stock ms", "preset", "of stock", "of the better forced", "forced sparse", "sparse calls", "work")
    ]
    for length in tokens:
        with profile.calibrating():
            calibrate(CallSize("", length, heads), place, dtype, steps)
        stock, inputs = models.build(block, (length // 256, 16, 16), place, dtype)
        configs: dict[str, Any] = {"dense": {"config": "dense"}}
        for preset in _PRESETS:
            configs[preset] = {"config": preset, **_ALL_SPARSE}
            configs[f"{preset}, forced"] = {**configs[preset], "min_tokens": 0}
        copies = {name: copy.deepcopy(stock, {id(x): x for x in stock.parameters()}) for name in configs}
        handles = {name: patch(copies[name], **config) for name, config in configs.items()}
        times: dict[str, list[float]] = {name: [] for name in ("stock", *configs)}
        contenders, shuffler = [("stock", stock), *copies.items()], random.Random(0)
        with without_warnings():
            while sum(map(sum, times.values())) < seconds:
                for step in range(steps):
                    for name, module in shuffler.sample(contenders, len(contenders)):
                        if name in handles:
                            handles[name].set_step(step, steps)
                        times[name].append(clock.timed(place, functools.partial(module, **inputs)))
            reports = {name: handle.report() for name, handle in handles.items()}
        mean = {  # A busy neighbour only adds time, so each step counts with its best.
            name: statistics.mean(min(each[step::steps]) for step in range(steps)) for name, each in times.items()
        }
        for preset in _PRESETS:
            forced = mean[f"{preset}, forced"]
            ratios = mean["stock"] / mean[preset], min(mean["dense"], forced) / mean[preset], mean["stock"] / forced
            calls, work = f"{reports[preset].sparse_calls} of {steps}", f"{reports[f'{preset}, forced'].work:.0%}"
            rows.append(
                (str(length), f"{1000 * mean['stock']:.0f}", preset, *(f"{x:.2f}×" for x in ratios), calls, work)
            )
    print(table(rows))


if __name__ == "__main__":
    typer.run(main)
