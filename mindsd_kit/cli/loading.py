"""Loads a pipeline for the commands that time their generations."""

from collections.abc import Collection, Sequence

from mindsd_kit.config import Config, load_config
from mindsd_kit.errors import ArgumentError
from mindsd_kit.evaluate.runner import Runner, refuse_several_processes
from mindsd_kit.generation.request import Request
from mindsd_kit.generation.running import guarded
from mindsd_kit.generation.session import Session
from mindsd_kit.patching import unpatch


def load_runner(session: Session, requests: Sequence[Request], configs: Collection[Config] = ()) -> Runner:
    """The weights are placed once, so the plan leaves room for sparse attention and for what any of `configs` adds."""
    refuse_several_processes()
    if len(set(map(session.variant, requests))) > 1:
        raise ArgumentError(
            "the rows need different LoRAs, guiders or pipelines, and one pipeline is measured; split the file"
        )
    cache = next((each.cache for each in configs if each.cache and each.cache.method == "first_block"), None)
    decode = "fast" if any(each.decode == "fast" for each in configs) else "stock"
    session.planned_for = load_config("balanced", cache=cache, decode=decode)
    pipeline = session.load(requests)
    unpatch(pipeline)  # The runner patches it with each config in turn.
    if hasattr(pipeline, "set_progress_bar_config"):
        pipeline.set_progress_bar_config(leave=False, disable=None)  # only on a terminal
    return Runner(pipeline, guarded)
