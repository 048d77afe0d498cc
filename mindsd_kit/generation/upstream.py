"""The private names of diffusers that generating depends on. tests/generation/test_session.py holds them to it."""

from collections.abc import Iterator
from typing import Any

from mindsd_kit.loading.pipelines import is_modular


def progress_bar_owners(pipeline: Any) -> list[Any]:
    """A modular pipeline's bars belong to its loops. Its public `blocks` is a copy in newer releases."""
    owners = _nested(vars(pipeline).get("_blocks") or pipeline.blocks) if is_modular(pipeline) else [pipeline]
    return [owner for owner in owners if hasattr(owner, "progress_bar")]


def _nested(block: Any) -> Iterator[Any]:
    yield block
    for inner in getattr(block, "sub_blocks", {}).values():
        yield from _nested(inner)
