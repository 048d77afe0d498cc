"""The private names of diffusers that generating depends on. The tests in tests/generation check each."""

import re
from collections.abc import Iterator
from typing import Any

from mindsd_kit.loading.pipelines import is_modular

_PROMPT_METHODS = re.compile(r"_?encode_prompt\w*|_get_\w+_embeds")


def progress_bar_owners(pipeline: Any) -> list[Any]:
    """A modular pipeline's bars belong to its loops. Its public `blocks` is a copy in newer releases."""
    owners = _nested(vars(pipeline).get("_blocks") or pipeline.blocks) if is_modular(pipeline) else [pipeline]
    return [owner for owner in owners if hasattr(owner, "progress_bar")]


def prompt_methods(pipeline: Any) -> list[str]:
    """Those that turn prompts into embeddings. One of the user's own may depend on more than its arguments."""
    names = filter(_PROMPT_METHODS.fullmatch, dir(type(pipeline)))
    return [name for name in names if getattr(getattr(pipeline, name), "__module__", "").startswith("diffusers.")]


def is_swapped(model: Any) -> bool:
    """Whether it comes to the device for each use, by accelerate's hook or the memory plan's."""
    return hasattr(model, "_hf_hook") and getattr(model._hf_hook, "swaps", True)


def _nested(block: Any) -> Iterator[Any]:
    yield block
    for inner in getattr(block, "sub_blocks", {}).values():
        yield from _nested(inner)
