"""`Session`: one model, loaded and patched once, that makes one result for each request."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

from mindsd_kit.config import Config, ConfigSource, load_config
from mindsd_kit.errors import ArgumentError, BusyError
from mindsd_kit.generation import keywords, running
from mindsd_kit.generation.calls import Call, Caller
from mindsd_kit.generation.io.encoding import Clip, check_format
from mindsd_kit.generation.progress import OnStep, steps_reported
from mindsd_kit.generation.request import Problems, Request
from mindsd_kit.generation.result import Result, checked_output, metadata_of, model_settings
from mindsd_kit.loading import loras, ranks
from mindsd_kit.loading.devices import free_memory
from mindsd_kit.loading.load import LoadedModel, Variant, load
from mindsd_kit.loading.lora_spec import Lora
from mindsd_kit.loading.resolve import resolve
from mindsd_kit.patching import watching
from mindsd_kit.patching.api import Handle, patch

logger = logging.getLogger("mindsd_kit.notes")


class Session:
    """Does in Python what `mindsd generate` does. The weights load with the first request, or with `load()`.

    Args:
        model: a hub id, a diffusers folder, or a pipeline that you have built. None means the demo model.
        config: a preset name, a YAML path, a dict or a Config, as for `patch`. None means `balanced`, or `dense` for
            a model of no known family.
        options: the model's flags as keywords, such as `lora`, `scheduler` and `offload`, and config keys.
    """

    def __init__(self, model: object = None, config: ConfigSource = None, **options: Any) -> None:
        overrides = {key: options.pop(key) for key in Config.known_keys() if key in options}
        self.config = load_config(config, **overrides)
        self.resolved = resolve(keywords.spec_of(model, options))
        if config is None and not self.resolved.checkpoint.has_family:
            logger.info("Attention stays dense, since the model is of no known family. --config turbo can skip steps")
            self.config = load_config("dense", **overrides)
        self.resolved.check_config(self.config)
        self._callers: dict[type, Caller] = {}
        self._fitting_loras: set[Lora] = set(self.resolved.loras)
        self._loaded: tuple[LoadedModel, Handle] | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def generate(
        self,
        request: Request | str | None = None,
        /,
        *,
        output: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        quality: int | None = None,
        on_step: OnStep | None = None,
        **settings: Any,
    ) -> Result:
        """Makes one image or video. Whatever the settings leave open comes from the model's recipe.

        Args:
            request: the prompt.
            output: a file to write. `overwrite` and `quality` are as for `Result.save`.
            on_step: is called with `(done, total)` after each step. Whatever it raises cancels the request.
            settings: such as `seed`, `steps`, `image` and `lora`, and any other argument of the pipeline's call.
        """
        with self._in_use():
            request = keywords.request_of(request, settings)
            if output is not None:
                self.check_formats([request], [checked_output(output, overwrite, quality).suffix], quality)
            elif overwrite or quality is not None:
                raise ArgumentError("overwrite and quality are for a file; add output=..., or pass them to save()")
            self._check(request)
            call = self.prepare(request)
            loaded, handle = self._load([request])
            try:
                result = self._run(request, call, loaded, handle, on_step)
            except BaseException:
                free_memory(loaded.pipeline)
                raise
            if output is not None and ranks.writes_for_group(self.config):
                result.save(output, overwrite=overwrite, quality=quality)
            return result

    def load(self, requests: Sequence[Request] = ()) -> Any:
        """Loads the weights now, and returns the patched pipeline. `requests` are those that will follow, if known."""
        with self._in_use():
            return self._load(requests)[0].pipeline

    def close(self) -> None:
        """Removes the patch and lets go of the weights."""
        if self._is_closed:
            return
        with self._in_use():
            if self._loaded is not None:
                self._loaded[1].remove()
            self._loaded, self._is_closed = None, True
            free_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check(self, requests: Sequence[Request]) -> None:
        """Refuses requests that the model cannot take, several at once. No weight loads."""
        problems = Problems()
        for request in requests:
            with problems.at(request.file, request.line):
                self._check(request)
        problems.raise_any()

    def check_formats(self, requests: Sequence[Request], suffixes: Sequence[str], quality: int | None) -> None:
        problems = Problems()
        for request, suffix in zip(requests, suffixes, strict=True):
            with problems.at(request.file, request.line):
                check_format(suffix, self.caller(request).makes_video and request.frames != 1, quality)
        problems.raise_any()

    def prepare(self, request: Request) -> Call:
        """The arguments of the pipeline's call. This reads the request's images and videos."""
        return self.caller(request).prepare(request)

    def caller(self, request: Request) -> Caller:
        pipeline_class = self.resolved.pipeline_class(request.image is not None, request.video is not None)
        if pipeline_class not in self._callers:
            self._callers[pipeline_class] = Caller(self.resolved, pipeline_class)
        return self._callers[pipeline_class]

    def variant(self, request: Request) -> Variant:
        caller = self.caller(request)
        chosen = self.resolved.loras if request.lora is None else request.lora
        return Variant(caller.pipeline_class, chosen, request.guidance if caller.uses_guider else None)

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise BusyError("this session is in use by another call; wait for that to end, or open a second session")
        try:
            if self._is_closed:
                raise ArgumentError("this session is closed; open a new one")
            yield
        finally:
            self._lock.release()

    def _check(self, request: Request) -> None:
        self.caller(request).check(request)
        if unseen := [lora for lora in request.lora or () if lora not in self._fitting_loras]:
            loras.check(unseen, self.resolved.checkpoint, self.resolved.skeleton)
            self._fitting_loras.update(unseen)

    def _load(self, requests: Sequence[Request]) -> tuple[LoadedModel, Handle]:
        if self._loaded is None:
            first, *others = dict.fromkeys(map(self.variant, requests or [Request()]))
            # Where requests differ, a LoRA that fails to load must fail only its own.
            loaded = load(
                self.resolved, Variant(first.pipeline_class, self.resolved.loras) if others else first, self.config
            )
            self._loaded = loaded, patch(loaded.pipeline, self.config)
        return self._loaded

    def _run(self, request: Request, call: Call, loaded: LoadedModel, handle: Handle, on_step: OnStep | None) -> Result:
        caller, variant = self.caller(request), self.variant(request)
        pipeline = loaded.switch_to(variant)
        started = time.perf_counter()
        # A pipeline of another class on the same weights carries no patch of its own.
        with steps_reported(pipeline, on_step), watching.calling(pipeline, handle._patch):
            frames, sound = running.run(pipeline, call.arguments, request.seed)
        seconds = time.perf_counter() - started

        settings = call.settings | {"height": frames.shape[1], "width": frames.shape[2]}
        if caller.makes_video:
            settings["frames"] = len(frames)
        if caller.uses_guider:
            settings["guidance"] = getattr(pipeline.guider, "guidance_scale", None)
        settings |= model_settings(self.resolved)
        metadata = metadata_of(request, settings, self.resolved, loaded, self.config)
        clip = Clip(frames, call.fps, sound, metadata)
        return Result(clip, request.seed, settings, str(loaded.device), metadata["dtype"], seconds, handle.report())
