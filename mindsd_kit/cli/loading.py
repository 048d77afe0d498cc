"""Loads a pipeline for the commands that time their generations."""

from mindsd_kit.errors import ArgumentError
from mindsd_kit.evaluate.runner import Runner, refuse_several_processes
from mindsd_kit.generation.running import guarded
from mindsd_kit.generation.source import Source


def load_runner(source: Source) -> Runner:
    refuse_several_processes()
    if len(source.setups) > 1:
        raise ArgumentError(
            "the rows need different LoRAs, guiders or pipelines, and one pipeline is measured; split the file"
        )
    pipeline = source.load()
    if hasattr(pipeline, "set_progress_bar_config"):
        pipeline.set_progress_bar_config(leave=False, disable=None)  # only on a terminal
    return Runner(pipeline, guarded)
