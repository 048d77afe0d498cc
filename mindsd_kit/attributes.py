"""Replaces an attribute of one object for a while."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def overridden(owner: object, name: str, value: object) -> Iterator[None]:
    """Writes to the instance's own dictionary, so that neither its class nor its `__setattr__` is involved."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)
