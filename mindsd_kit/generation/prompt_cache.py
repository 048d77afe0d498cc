"""Keeps the embeddings of recent prompts, so that the text encoder need not run, or come to the device, again."""

import contextlib
import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from mindsd_kit.attributes import overridden
from mindsd_kit.cache.tensors import map_tensors, tensors_in
from mindsd_kit.generation import upstream
from mindsd_kit.patching.upstream import adapter_settings
from mindsd_kit.upstream import pytree

MAX_BYTES = 256 * 10**6  # in the host's memory
_PLAIN = (str, int, float, type(None), torch.device, torch.dtype)
_AFTER_THE_PROMPT = ("encode_image", "preprocess_conditions", "prepare_latents", "progress_bar")


class _PromptIsEncoded(BaseException):
    """Ends a pipeline's call early, past its own handlers."""


class _Entry(NamedTuple):
    result: Any  # with its tensors on the host, so that the device's memory is left to the model
    devices: list[torch.device]  # where each came from
    nbytes: int

    def restored(self) -> Any:
        """A copy, since the pipeline may write to what it gets."""
        devices = iter(self.devices)
        return map_tensors(lambda tensor: tensor.to(next(devices), copy=True), self.result)


class PromptCache:
    """It wraps the pipeline's own encoding methods. The innermost take one prompt, so a negative one is kept apart."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # the least recently used first
        self._encoders: object = None
        self._calls = self._bytes_stored = self._calls_not_kept = 0  # These only grow.
        self._lora_scale: object = None

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries.values())

    @contextlib.contextmanager
    def serving(self, pipeline: Any, loras: object) -> Iterator[None]:
        """`loras` stands for the LoRAs that are loaded. They count only if one of them touches a text encoder."""
        encoders = text_encoders(pipeline)
        layers = (layer for encoder in encoders for layer in encoder.modules() if getattr(layer, "lora_A", None))
        adapters = [repr(adapter_settings(layer)) for layer in layers]
        if (state := (list(map(id, encoders)), adapters, loras if adapters else None)) != self._encoders:
            self.clear()
            self._encoders = state
        with contextlib.ExitStack() as stack:
            for name in upstream.prompt_methods(pipeline):
                cached = functools.partial(self._call, getattr(pipeline, name), pipeline)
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

    def _call(self, method: Any, pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        # The outer method scales the encoder's LoRAs, and does not tell the inner ones.
        self._lora_scale = kwargs.get("lora_scale", self._lora_scale)
        key = _key((method.__qualname__, args, kwargs, self._lora_scale), pipeline)
        if key in self._entries:
            self._entries.move_to_end(key)
            return self._entries[key].restored()
        calls = self._calls
        result = method(*args, **kwargs)
        if self._calls == calls:  # Otherwise the methods that it called have kept their own results.
            self._keep(key, result)
        return result

    def _keep(self, key: Hashable, result: object) -> None:
        tensors = tensors_in(result)
        nbytes = sum(tensor.nbytes for tensor in tensors)
        is_plain = all(isinstance(leaf, (torch.Tensor, *_PLAIN)) for leaf in pytree.tree_leaves(result))
        if key is None or not is_plain or not 0 < nbytes <= MAX_BYTES:
            self._calls_not_kept += 1
            return
        on_host = map_tensors(lambda tensor: tensor.to("cpu", copy=True), result)
        self._entries[key] = _Entry(on_host, [tensor.device for tensor in tensors], nbytes)
        self._bytes_stored += nbytes
        while self.nbytes > MAX_BYTES:
            self._entries.popitem(last=False)


def text_encoders(pipeline: Any) -> list[torch.nn.Module]:
    parts = pipeline.components.items()
    return [part for name, part in parts if isinstance(part, torch.nn.Module) and re.match("text_enc|mllm", name)]


def _key(call: object, pipeline: Any) -> Hashable:
    """None for a call with an image, a tensor or an unknown object. The pipeline's components count by identity."""
    leaves, structure = pytree.tree_flatten(call)
    components = set(map(id, pipeline.components.values()))
    if not all(isinstance(leaf, _PLAIN) or id(leaf) in components for leaf in leaves):
        return None
    return repr(structure), *(leaf if isinstance(leaf, _PLAIN) else (id(leaf),) for leaf in leaves)
