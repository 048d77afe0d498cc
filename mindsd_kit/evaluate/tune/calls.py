"""Which calls `tune` searches on, and which it holds out."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from mindsd_kit.errors import ArgumentError, ArgumentTypeError, brief
from mindsd_kit.evaluate.spacing import spread
from mindsd_kit.generation.pipeline_call import PipelineCall
from mindsd_kit.loading.identity import digest

MOST_CALLS = 12


def read_calls(pipe: Any, calls: object) -> list[PipelineCall]:
    """Checks them all, and returns a few distinct ones, spread over the list."""
    if isinstance(calls, str | bytes) or not isinstance(calls, Sequence):
        raise ArgumentTypeError(f"calls={brief(calls)} must be a list of prompts, or of dicts of the call's arguments")
    if not calls:
        raise ArgumentError("calls is empty; give at least one prompt, or one dict of the call's arguments")
    checked = []
    for index, call in enumerate(calls):
        if not isinstance(call, str | Mapping):
            raise ArgumentTypeError(f"calls[{index}]={brief(call)} must be a prompt, or a dict of the call's arguments")
        try:
            checked.append(PipelineCall.read(pipe, {"prompt": call} if isinstance(call, str) else call))
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"calls[{index}]: {error}") from None
    return list({name_of(call): call for call in spread(checked, MOST_CALLS)}.values())


def name_of(call: PipelineCall) -> str:
    return digest([call.arguments, call.seed])


def in_order_of_use(calls: list[PipelineCall], for_search: int) -> Iterator[PipelineCall]:
    """The search's calls, then the held-out ones, without end. Where the user's run out, they get new seeds."""
    searched = spread(range(len(calls)), min(for_search, (len(calls) + 1) // 2))
    search = [calls[index] for index in searched]
    held_out = [call for index, call in enumerate(calls) if index not in searched]
    taken = {seed for call in calls for seed in _seeds(call)}
    seeds = (seed for seed in itertools.count() if seed not in taken)

    def reseeded(originals: list[PipelineCall]) -> Iterator[PipelineCall]:
        return (call.with_seed(next(seeds)) for call in itertools.cycle(originals))

    yield from itertools.islice(itertools.chain(search, reseeded(search)), for_search)
    yield from held_out
    yield from reseeded(held_out + search)


def _seeds(call: PipelineCall) -> list[int]:
    given = call.arguments.get("generator")
    generators = given if isinstance(given, list | tuple) else [given]
    return [call.seed, *(each.initial_seed() for each in generators if isinstance(each, torch.Generator))]
