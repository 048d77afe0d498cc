"""`mindsd bench --quality`."""

import dataclasses
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from mindsd_kit.cli import outputs
from mindsd_kit.cli.console import facts_table, libraries_print_to_stderr, print_result, say
from mindsd_kit.cli.loading import load_runner
from mindsd_kit.errors import ArgumentError, brief, suggest
from mindsd_kit.evaluate.quality.study import DEMO_PROMPTS, MEASURES, Study
from mindsd_kit.evaluate.quality.tables import tables
from mindsd_kit.evaluate.timing import without_warnings
from mindsd_kit.generation.pipeline_call import PipelineCall
from mindsd_kit.generation.request import Request
from mindsd_kit.generation.rows import read_requests
from mindsd_kit.generation.session import Session
from mindsd_kit.loading.spec import MAX_SEED, ModelSpec


def bench_quality(
    spec: ModelSpec,
    requests: list[Request],
    only: Sequence[str],
    repeats: int | None,
    output: Path | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    measures = [name for name in only if name != "pipeline"] or MEASURES
    for name in measures:
        if name not in MEASURES:
            raise ArgumentError(f"--only is not for --quality with {brief(name)}; {suggest(name, MEASURES)}")
    if requests[0].fps is not None:
        raise ArgumentError("--fps has no use here, since no video is written; leave it out")
    if repeats and not {"methods", "generations"} & set(measures):
        raise ArgumentError("--repeats is for timing the methods; add --only methods, or leave it out")
    _check_plot(output, overwrite, measures)
    first, *others = requests = read_requests(requests)
    if spec.is_demo and first.prompt is None and not others:
        seeds = ((first.seed + offset) % (MAX_SEED + 1) for offset in range(len(DEMO_PROMPTS)))
        requests = [first.model_copy(update={"prompt": p, "seed": s}) for p, s in zip(DEMO_PROMPTS, seeds, strict=True)]

    study = Study(measures, repeats or 3, say)
    with libraries_print_to_stderr(), torch.no_grad(), without_warnings():
        session = Session(spec, "dense")
        session.check(requests)
        runner = load_runner(session, requests)
        calls = [PipelineCall.read(runner.pipe, session.prepare(each).arguments, each.seed) for each in requests]
        name = session.resolved.checkpoint.label
        study.on_pipeline(name, runner, calls)

    facts = runner.environment()
    data = {"environment": facts, "output": output and str(output), **dataclasses.asdict(study.results)}
    print_result("\n\n".join([facts_table(facts), *tables(study.results, name)]), data, as_json)
    if output:  # last, so that a full disk does not cost the figures
        from mindsd_kit.evaluate.quality.plot import save_plot

        save_plot(study.results.attention, output)
        say(f"Wrote {output}")


def _check_plot(output: Path | None, overwrite: bool, measures: Sequence[str]) -> None:
    if overwrite and output is None:
        raise ArgumentError("--overwrite replaces the plot that --output names; add that, or leave it out")
    if output and "methods" not in measures:
        raise ArgumentError("--output is for the plot of the methods; add --only methods, or leave it out")
    outputs.check(output, (".png", ".svg", ".pdf"), overwrite)
    if output and not find_spec("matplotlib"):
        raise ArgumentError("--output draws with matplotlib; pip install matplotlib, or leave it out for the tables")
