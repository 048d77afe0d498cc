"""Keeps the embeddings of recent prompts, so that the text encoder need not run, or come to the device, again."""

import contextlib
import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from mindsd_kit.attributes import overridden
from mindsd_kit.generation import upstream
from mindsd_kit.patching.upstream import adapter_settings

MAX_BYTES = 256 * 10**6  # in the host's memory
_PLAIN = (str, int, float, type(None), torch.device, torch.dtype)
_AFTER_THE_PROMPT = ("encode_image", "prepare_latents", "progress_bar")


class _NotPlain(Exception):
    """An image, a tensor or an unknown object, for which no key or copy is made."""


class _PromptIsEncoded(BaseException):
    """Ends a pipeline's call early, past its own handlers."""


class _OnHost(NamedTuple):
    tensor: torch.Tensor
    device: torch.device  # where it came from


class PromptCache:
    """It wraps the pipeline's own encoding methods. The innermost take one prompt, so a negative one is kept apart."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()  # least recently used first, with bytes
        self._encoders: object = None
        self._calls = self._bytes_stored = self._calls_not_kept = 0  # These only grow.
        self._lora_scale: object = None

    @property
    def nbytes(self) -> int:
        return sum(size for _, size in self._entries.values())

    @contextlib.contextmanager
    def serving(self, pipeline: Any, loras: object) -> Iterator[None]:
        """`loras` stands for the LoRAs that are loaded. They count only if one of them touches a text encoder."""
        encoders = text_encoders(pipeline)
        layers = (layer for encoder in encoders for layer in encoder.modules() if getattr(layer, "lora_A", None))
        adapters = [repr(adapter_settings(layer)) for layer in layers]
        if (state := (list(map(id, encoders)), adapters, loras if adapters else None)) != self._encoders:
            self.clear()
            self._encoders = state
        components = {id(part): name for name, part in pipeline.components.items() if part is not None}
        with contextlib.ExitStack() as stack:
            for name in upstream.prompt_methods(pipeline):
                cached = functools.partial(self._call, getattr(pipeline, name), components)
                stack.enter_context(overridden(pipeline, name, cached))
            yield

    def encode_ahead(self, pipeline: Any, loras: object, calls: Iterable[Callable[[], object]]) -> int:
        """Runs each call only until its prompts are encoded, while half the cache holds them. Returns how many ran."""

        def stop(*_: object, **__: object) -> NoReturn:
            raise _PromptIsEncoded

        count, stored, not_kept = 0, self._bytes_stored, self._calls_not_kept
        with self.serving(pipeline, loras), contextlib.ExitStack() as stack:
            for name in _AFTER_THE_PROMPT:
                stack.enter_context(overridden(pipeline, name, stop))
            for call in calls:
                with contextlib.suppress(_PromptIsEncoded, Exception):  # A request that fails says why in its turn.
                    call()
                count += 1
                if self._calls_not_kept > not_kept:  # Then nothing is gained, as where the encoder also sees an image.
                    return count + sum(1 for _ in calls)
                if self._bytes_stored - stored > MAX_BYTES // 2:
                    break
        return count

    def clear(self) -> None:
        self._entries.clear()

    def _call(self, method: Any, components: dict[int, str], /, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        # The outer method scales the encoder's LoRAs, and does not tell the inner ones.
        self._lora_scale = kwargs.get("lora_scale", self._lora_scale)
        try:
            key = _key((method.__qualname__, args, kwargs, self._lora_scale), components)
        except _NotPlain:
            key = None
        if key in self._entries:
            self._entries.move_to_end(key)
            return _restored(self._entries[key][0])
        calls = self._calls
        result = method(*args, **kwargs)
        if self._calls == calls:  # Otherwise the methods that it called have kept their own results.
            self._keep(key, result)
        return result

    def _keep(self, key: Hashable, result: object) -> None:
        sizes: list[int] = []
        try:
            kept = None if key is None else _on_host(result, sizes)
        except _NotPlain:
            kept = None
        if kept is None or sum(sizes) > MAX_BYTES:
            self._calls_not_kept += 1
            return
        self._entries[key] = kept, sum(sizes)
        self._bytes_stored += sum(sizes)
        while self.nbytes > MAX_BYTES:
            self._entries.popitem(last=False)


def text_encoders(pipeline: Any) -> list[torch.nn.Module]:
    parts = pipeline.components.items()
    return [part for name, part in parts if isinstance(part, torch.nn.Module) and re.match("text_enc|mllm", name)]


def _key(value: object, components: dict[int, str]) -> Hashable:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        return tuple(_key(item, components) for item in items)
    if id(value) in components:
        return components[id(value)], id(value)
    raise _NotPlain


def _on_host(value: Any, sizes: list[int]) -> Any:
    """A copy, since the pipeline may write to what it gets. The device's memory is left to the model."""
    if isinstance(value, torch.Tensor):
        sizes.append(value.nbytes)
        return _OnHost(value.to("cpu", copy=True), value.device)
    if type(value) in (list, tuple):
        return type(value)(_on_host(item, sizes) for item in value)
    if isinstance(value, _PLAIN):
        return value
    raise _NotPlain


def _restored(value: Any) -> Any:
    if isinstance(value, _OnHost):
        return value.tensor.to(value.device, copy=True)
    return type(value)(map(_restored, value)) if type(value) in (list, tuple) else value
