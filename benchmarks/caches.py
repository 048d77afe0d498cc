"""What the step cache gains and costs on whole generations of 50 steps. caches.md has the results.

python -m benchmarks.caches {cifar,demo,guided,turbo,peers} [--seeds 6] [--first-seed N] [--frames N]
"""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import diffusers
import torch

import mindsd_kit
from mindsd_kit.attributes import overridden
from mindsd_kit.demo.pipeline import DemoPipeline, load_demo_pipeline
from mindsd_kit.demo.vocabulary import ATTRIBUTES
from mindsd_kit.evaluate.fidelity import psnr
from mindsd_kit.evaluate.wording import table
from mindsd_kit.patching import upstream

STEPS, GUIDANCE_SCALE = 50, 3
FIRST_SEED = 730_511  # The cache's settings were chosen on other seeds. Keep it so.


class Contender(NamedTuple):
    setting: Callable[[Any], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    steps: int = STEPS


class Run(NamedTuple):
    seconds: float
    psnr: float
    estimate: float | None


class GuidedDemo(DemoPipeline):
    """The demo model was trained without guidance, which is imitated here against the mean of all prompts."""

    def __call__(self, *args: Any, **call: Any) -> Any:
        model, mean = self.transformer, torch.cat([torch.full((len(words),), 1 / len(words)) for words in ATTRIBUTES])

        def guided(inputs: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor, **options: Any) -> Any:
            cond, uncond = (model(inputs, timestep, each, **options)[0] for each in (text, mean.expand_as(text)))
            return (uncond + GUIDANCE_SCALE * (cond - uncond),)

        vars(guided).update(dtype=model.dtype, cache_context=contextlib.nullcontext)
        with overridden(self, "transformer", guided):
            return DemoPipeline.__call__(self, *args, **call)


def replay(passes: int) -> Contender:
    return Contender(lambda pipe: mindsd_kit.patch(pipe, "dense", cache={"budget": passes / STEPS}))


@contextlib.contextmanager
def first_block_cache(pipe: Any, threshold: float) -> Iterator[None]:
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=threshold))
    upstream.forget_listed_hooks(pipe.transformer)
    yield
    pipe.transformer.disable_cache()
    upstream.forget_listed_hooks(pipe.transformer)


@contextlib.contextmanager
def db_cache(pipe: Any, threshold: float) -> Iterator[None]:
    """With its default of eight warm-up steps, or of eight blocks, it could not get as fast on a small model."""
    import cache_dit

    model, pattern = pipe.transformer, cache_dit.ForwardPattern.Pattern_2
    adapter = cache_dit.BlockAdapter(pipe=pipe, transformer=model, blocks=model.blocks, forward_pattern=pattern)
    config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=3, residual_diff_threshold=threshold)
    cache_dit.enable_cache(adapter, cache_config=config)
    yield
    cache_dit.disable_cache(adapter)


_BUDGETS = {f"replay, {passes} passes": replay(passes) for passes in (25, 16, 10)}
_FEWER = {"16 plain steps": Contender(steps=16)}
_PEERS = {
    f"{name} at {threshold}": Contender(functools.partial(setting, threshold=threshold))
    for name, setting in (("FirstBlockCache", first_block_cache), ("DBCache", db_cache))
    for threshold in (0.09, 0.3)
}
STUDIES = {
    "cifar": {**_BUDGETS, **_FEWER},
    "demo": {**_BUDGETS, **_FEWER},
    "guided": {**_BUDGETS, **_FEWER},
    "turbo": {"turbo": Contender(lambda pipe: mindsd_kit.patch(pipe, "turbo"))},
    "peers": {"replay, 16 passes": replay(16), **_PEERS},
}


def load(study: str) -> Any:
    if study == "cifar":
        pipe = diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
        pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    else:
        pipe = GuidedDemo(**load_demo_pipeline().components) if study == "guided" else load_demo_pipeline()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def measure(pipe: Any, contenders: dict[str, Contender], calls: dict[int, Any]) -> dict[str, list[Run]]:
    """`calls` has the arguments for each seed. The contenders take turns, so that a busy spell slows all alike."""

    def generate(contender: Contender, seed: int) -> tuple[Any, float, float | None]:
        generator, call = torch.Generator().manual_seed(seed), calls[seed]
        with contender.setting(pipe) as handle:
            started = time.perf_counter()
            pixels = pipe(**call, num_inference_steps=contender.steps, generator=generator, output_type="np")[0]
            seconds = time.perf_counter() - started
        report = handle.report() if hasattr(handle, "report") else None
        # The estimate leaves sparse attention out, so it is compared only where there was none.
        return pixels, seconds, None if report is None or report.sparse_calls else report.cache_psnr

    generate(next(iter(contenders.values()))._replace(steps=2), min(calls))  # to warm up
    runs: dict[str, list[Run]] = {name: [] for name in ("unpatched", *contenders)}
    for seed in calls:
        reference, seconds, _ = generate(Contender(), seed)
        runs["unpatched"].append(Run(seconds, float("inf"), None))
        for name, contender in contenders.items():
            pixels, seconds, estimate = generate(contender, seed)
            runs[name].append(Run(seconds, psnr(pixels, reference), estimate))
    return runs


def summary(runs: dict[str, list[Run]]) -> str:
    rows = [("config", "speed-up", "mean PSNR", "lowest", "cache_psnr minus the PSNR, by seed")]
    unpatched = sum(run.seconds for run in runs["unpatched"])
    for name, own in list(runs.items())[1:]:
        scores, speed_up = [run.psnr for run in own], unpatched / sum(run.seconds for run in own)
        misses = " ".join(f"{run.estimate - run.psnr:+.1f}" for run in own if run.estimate is not None)
        rows.append((name, f"{speed_up:.2f}×", f"{statistics.fmean(scores):.1f} dB", f"{min(scores):.1f} dB", misses))
    return table(rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--frames", type=int, default=2, help="of the demo model")
    options = parser.parse_args(arguments)
    colours = list(ATTRIBUTES[0])  # The seed picks the shape and the direction.
    calls = {
        seed: {} if options.study == "cifar" else {"prompt": colours[seed % len(colours)], "num_frames": options.frames}
        for seed in range(options.first_seed, options.first_seed + options.seeds)
    }
    print(summary(measure(load(options.study), STUDIES[options.study], calls)))


if __name__ == "__main__":
    main()
