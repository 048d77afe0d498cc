"""`tune`: the fastest config that stays within a PSNR of the dense result."""

import logging
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mindsd_kit.config import Config, ConfigSource, load_config
from mindsd_kit.errors import ArgumentError, ArgumentTypeError, ConfigError, brief
from mindsd_kit.evaluate import fidelity
from mindsd_kit.evaluate.runner import Runner, refuse_parallelism
from mindsd_kit.evaluate.timing import without_warnings
from mindsd_kit.evaluate.tune.calls import in_order_of_use, name_of, read_calls
from mindsd_kit.evaluate.tune.result import Tuning, explain
from mindsd_kit.evaluate.tune.search import MAX_BUDGET, MIN_BUDGET, Search, search_calls
from mindsd_kit.evaluate.tune.space import Point
from mindsd_kit.evaluate.tune.state import MACHINE, MODEL, SearchState
from mindsd_kit.evaluate.tune.trials import Trials, find_space
from mindsd_kit.generation.io.output_files import as_path
from mindsd_kit.loading.identity import digest, pipeline_digest

MAX_PSNR = 100
_FIRST_KEYS = {
    *("version", "method", "options", "sparsity", "max_error", "min_tokens", "backend", "strict", "rules", "cache"),
    *("dense_first_steps", "dense_last_steps", "dense_first_layers", "ulysses"),
}

logger = logging.getLogger("mindsd_kit")


def tune(
    pipe: Any,
    calls: Sequence[str | Mapping[str, Any]],
    psnr: float = 30,
    *,
    budget: int = 40,
    config: ConfigSource = None,
    state: str | os.PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
) -> Tuning:
    """Find the fastest config that reaches `psnr` on every call tried, and check it on calls that were held out.

    The pipeline is left as it was, with any patch that it had. See `met` on the result: there may be no such config.

    Args:
        pipe: an image or video pipeline.
        calls: prompts, or dicts of the pipeline's arguments, in which `seed` (default 0) may stand for a generator.
        psnr: the target in dB, against the dense result.
        budget: the most generations to run, dense ones included.
        config: where the search starts, and the keys that it does not change. None means the `balanced` preset.
        state: a folder that keeps each measurement. Calling again with the same folder resumes.
        progress: is given a line after each generation, as `print` would be. By default they are logged as INFO.
    """
    base = load_config(config)
    check_request(psnr, budget, base)
    if progress is not None and not callable(progress):
        raise ArgumentTypeError(f"progress={brief(progress)} must be a function that takes a line, such as print")
    folder = None if state is None else as_path("state", state)
    return run_tuning(Runner(pipe), calls, float(psnr), int(budget), base, folder, progress or logger.info)


def check_request(psnr: Any, budget: Any, base: Config) -> None:
    if isinstance(psnr, bool) or not isinstance(psnr, numbers.Real) or not 0 < float(psnr) <= MAX_PSNR:
        raise ArgumentError(f"psnr {brief(psnr)} must be a number of dB above 0 and up to {MAX_PSNR}, such as 30")
    if not isinstance(budget, numbers.Integral) or not MIN_BUDGET <= int(budget) <= MAX_BUDGET:
        raise ArgumentError(f"budget {brief(budget)} must be a whole number from {MIN_BUDGET} to {MAX_BUDGET}")
    if base.method == "dense" and base.cache is None:
        raise ConfigError("method: 'dense' leaves nothing to tune; start from a config with a sparse method or a cache")
    refuse_parallelism(base)


def run_tuning(
    runner: Runner,
    given: object,
    target: float,
    budget: int,
    base: Config,
    folder: Path | None,
    progress: Callable[[str], None],
) -> Tuning:
    calls = read_calls(runner.pipe, given)

    def reproduces(state: SearchState) -> bool:
        if (saved := state.reference(name_of(calls[0]))) is None:
            return False
        pixels = runner.generate(calls[0]).pixels
        return pixels.shape == saved.shape and fidelity.psnr(pixels, saved) >= target

    with runner.borrowed(), without_warnings():
        progress("Warming up")
        space, notes = find_space(runner, base, calls)
        facts = (target, budget, tuple(notes), type(runner.pipe).__name__, runner.environment())
        if not space.axes:
            return Tuning("not_faster", space.config(Point()), *facts)
        identity = {
            MODEL: pipeline_digest(runner.pipe),
            "prompts or their settings": digest([*map(name_of, calls)]),
            "config": _config_digest(base),
            MACHINE: digest(runner.environment()),
        }
        state = SearchState(folder, identity, target, reproduces)
        for line in state.news:
            progress(line)
        trials = Trials(runner, space, in_order_of_use(calls, search_calls(budget)), state, budget, progress)
        search = Search(space, target, budget, trials.measure)
        outcome, winner = search.run(lambda call: state.inherited(name_of(trials.calls[call])))
    return Tuning(
        outcome,
        space.config(winner or Point()),
        *facts,
        generations=search.generations,
        reasons=tuple(explain(search, winner, target)) if winner else (),
        _calls=tuple(call.summary() for call in trials.calls),
        _trials=tuple(search.trials),
        _winner=winner,
    )


def _config_digest(config: Config) -> str:
    """A key that came after 0.1.0 counts only where it is set, so that a state of that release is recognised."""
    keys, defaults = config.to_dict(), Config().to_dict()
    return digest({key: value for key, value in keys.items() if key in _FIRST_KEYS or value != defaults[key]})
