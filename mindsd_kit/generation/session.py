"""`Session`: one model, loaded and patched once, that makes one result for each request."""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from mindsd_kit.config import Config, ConfigSource, load_config
from mindsd_kit.errors import ArgumentError, BusyError, MindsdError
from mindsd_kit.generation import keywords, running, streaming, upstream
from mindsd_kit.generation.calls import Call, Caller
from mindsd_kit.generation.delivery import Delivery, Frames
from mindsd_kit.generation.io.encoding import Clip, check_format
from mindsd_kit.generation.progress import OnStep, steps_reported
from mindsd_kit.generation.prompt_cache import PromptCache, text_encoders
from mindsd_kit.generation.request import Problems, Request
from mindsd_kit.generation.result import Result, checked_output, metadata_of, model_settings, write_file
from mindsd_kit.loading import loras, ranks
from mindsd_kit.loading.devices import free_memory
from mindsd_kit.loading.load import LoadedModel, Variant, load
from mindsd_kit.loading.lora_spec import Lora
from mindsd_kit.loading.memory.workload import Workload
from mindsd_kit.loading.resolve import resolve
from mindsd_kit.patching import watching
from mindsd_kit.patching.api import Handle, patch

logger = logging.getLogger("mindsd_kit.notes")

Writer = Callable[[Clip], object]  # It is called on another thread, and reads the clip's frames once.
_MOST_AHEAD = 64
T = TypeVar("T")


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
        self.planned_for = self.config  # the config whose needs the memory plan leaves room for
        self._callers: dict[type, Caller] = {}
        self._fitting_loras: set[Lora] = set(self.resolved.loras)
        self._loaded: tuple[LoadedModel, Handle] | None = None
        self._prompts = PromptCache()
        self._lock, self._is_closed = threading.Lock(), False

    def generate(
        self,
        request: Request | str | None = None,
        /,
        *,
        output: str | os.PathLike[str] | Writer | None = None,
        overwrite: bool = False,
        quality: int | None = None,
        on_step: OnStep | None = None,
        **settings: Any,
    ) -> Result:
        """Makes one image or video. Whatever the settings leave open comes from the model's recipe.

        Args:
            request: the prompt.
            output: a file to write while the video is still decoding; the result then keeps no frames. `overwrite`
                and `quality` are as for `Result.save`.
            on_step: is called with `(done, total)` after each step. Whatever it raises cancels the request.
            settings: such as `seed`, `steps`, `image` and `lora`, and any other argument of the pipeline's call.
        """
        with self._in_use():
            request = keywords.request_of(request, settings)
            write = self._writer(request, output, overwrite, quality)
            self._check(request)
            call = self.prepare(request)
            loaded, handle = self._load([request])
            try:
                return loaded.retrying(lambda: self._run(request, call, loaded, handle, write, on_step))
            except BaseException as error:
                if not isinstance(error, BusyError):  # The call that has the pipeline still needs its weights.
                    free_memory(loaded.pipeline)
                raise

    def encode_ahead(self, requests: Sequence[Request]) -> int:
        """Where the text encoder is swapped in and out, encodes the first requests' prompts in one stay on the device.

        Returns how many requests to generate before calling this again.
        """
        with self._in_use():
            loaded, _ = self._load(requests)
            swaps = any(map(upstream.is_swapped, text_encoders(loaded.pipeline)))
            if not (swaps and requests[1:] and upstream.prompt_methods(loaded.pipeline)):
                return len(requests)
            variant = self.variant(requests[0])
            try:
                pipeline = loaded.switch_to(variant)
            except MindsdError:  # The request says why in its turn.
                return 1

            def call(request: Request) -> None:
                if self.caller(request).pipeline_class is variant.pipeline_class:  # unpatched, as it is no generation
                    variant.pipeline_class.__call__(pipeline, **self.prepare(request).arguments)

            calls = (functools.partial(call, request) for request in requests[:_MOST_AHEAD])
            count = self._prompts.encode_ahead(pipeline, loaded.loras, calls)
            free_memory(pipeline)
            return count

    def load(self, requests: Sequence[Request] = ()) -> Any:
        """Loads the weights now, and returns the patched pipeline. `requests` are those that will follow, if known."""
        with self._in_use():
            return self._load(requests)[0].pipeline

    def retrying(self, run: Callable[[], T]) -> T:
        """For code that calls the loaded pipeline itself. After running out of memory, `run` runs once more."""
        return run() if self._loaded is None else self._loaded[0].retrying(run)

    def close(self) -> None:
        """Removes the patch and the session's LoRAs, and lets go of the weights."""
        if self._is_closed:
            return
        with self._in_use():
            if self._loaded is not None:
                loaded, handle = self._loaded
                handle.remove()
                if loaded.loras != () and self.resolved.spec.pipeline is not None:  # It outlives the session.
                    loras.replace(loaded.pipeline, ())
            self._loaded, self._is_closed = None, True
            self._prompts.clear()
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
            variant = Variant(first.pipeline_class, self.resolved.loras) if others else first
            loaded = load(self.resolved, variant, self._largest(requests), self.planned_for)
            chosen = {"shard_weights": True} if loaded.is_sharded else {}  # The plan may have chosen that.
            self._loaded = loaded, patch(loaded.pipeline, load_config(self.config, **chosen))
        return self._loaded

    def _largest(self, requests: Sequence[Request]) -> Workload | None:
        """The weights load where this workload needs them. Rows that differ only in their inputs count as one."""
        kinds = {(each.height, each.width, each.frames, not each.image, not each.video): each for each in requests}
        found = []
        for request in kinds.values() or [Request()]:
            with contextlib.suppress(ArgumentError):  # An image that cannot be read fails only its row, when that runs.
                found.append((caller := self.caller(request)).workload(caller.outline(request)))
        return max(found, key=lambda workload: workload.pixels, default=None)

    def _writer(self, request: Request, output: object, overwrite: bool, quality: int | None) -> Writer | None:
        if output is None and (overwrite or quality is not None):
            raise ArgumentError("overwrite and quality are for a file; add output=..., or pass them to save()")
        if output is None:
            return None
        if not ranks.writes_for_group(self.config):
            return lambda _: None
        if callable(output):
            return output
        path = checked_output(output, overwrite, quality)
        self.check_formats([request], [path.suffix], quality)
        return lambda clip: write_file(clip, path, overwrite, quality)

    def _run(
        self,
        request: Request,
        call: Call,
        loaded: LoadedModel,
        handle: Handle,
        write: Writer | None,
        on_step: OnStep | None,
    ) -> Result:
        caller, sound = self.caller(request), None
        with watching.claimed(loaded.pipeline):  # The user may be calling it directly.
            pipeline = loaded.switch_to(self.variant(request))
            loaded.place_for(caller.workload(call))
        guidance = {"guidance": getattr(pipeline.guider, "guidance_scale", None)} if caller.uses_guider else {}
        settings = call.settings | guidance | model_settings(self.resolved, loaded)

        def clip_of(frames: Frames, size: tuple[int, int]) -> Clip:
            sized = settings | {"height": size[0], "width": size[1]}
            return Clip(frames, call.fps, sound, metadata_of(request, sized, self.resolved, loaded, self.config))

        streams = streaming.can_stream(caller.pipeline_class, call.arguments) and pipeline.vae is not None
        started = time.perf_counter()
        with (
            Delivery((lambda *given: write(clip_of(*given))) if write else None) as delivery,
            watching.calling(pipeline, handle._patch),  # One of another class on the same weights has no patch itself.
            steps_reported(pipeline, on_step),
            self._prompts.serving(pipeline, loaded.loras),
            streaming.decoding_into(pipeline.vae, delivery.add) if streams else contextlib.nullcontext(),
        ):
            frames, sound = running.run(pipeline, call.arguments, request.seed)
            if not streams:
                delivery.add(frames)
        seconds, (length, height, width) = time.perf_counter() - started, delivery.shape

        kept = None if write else clip_of(np.concatenate(delivery.kept), (height, width))
        made = settings | {"height": height, "width": width} | ({"frames": length} if caller.makes_video else {})
        dtype = str(loaded.dtype).removeprefix("torch.")
        return Result(delivery.shape, request.seed, made, str(loaded.device), dtype, seconds, handle.report(), kept)
