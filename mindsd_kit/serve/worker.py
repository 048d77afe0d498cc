"""One rank of a replica: a Session that runs jobs. Other threads may check jobs, watch one and cancel it."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from mindsd_kit.config.checked import BadKey
from mindsd_kit.errors import ArgumentError, MindsdError, OutOfMemoryError, brief, suggest
from mindsd_kit.generation.request import Request
from mindsd_kit.generation.session import Session
from mindsd_kit.loading.devices import free_memory
from mindsd_kit.loading.lora_spec import Lora, read_strength
from mindsd_kit.loading.ranks import Team
from mindsd_kit.serve.messages import Failure, Job, Made
from mindsd_kit.serve.settings import ServerSettings

_WARM_UP_STEPS = 2  # Presets keep the first step dense.
_AS_A_ROW = {"file": Path("request"), "line": 1}  # so that messages name keys, and not flags


class Worker:
    def __init__(self, settings: ServerSettings) -> None:
        self._limits = settings.limits
        self._session = Session(settings.spec, settings.config, **settings.overrides)
        self._team = Team(self._session.config)
        self._progress: dict[str, float] = {}
        self._cancelled: str | None = None
        warm_up = self._warm_up_request(settings.defaults)
        pipeline = self._session.load([warm_up])
        if hasattr(pipeline, "set_progress_bar_config"):
            pipeline.set_progress_bar_config(disable=True)
        with self._team.failing_together():
            self._session.generate(warm_up)

    def model_name(self) -> str:
        spec, checkpoint = self._session.resolved.spec, self._session.resolved.checkpoint
        if spec.model is None:
            return "demo" if spec.is_demo else checkpoint.pipeline_class.__name__
        return checkpoint.name if Path(spec.model).expanduser().is_dir() else spec.model  # without the server's paths

    def check(self, job: Job) -> dict[str, Any] | Failure:
        with tempfile.TemporaryDirectory() as folder:
            try:
                return self._checked(job, folder)[1]
            except MindsdError as error:
                return _failure(error, folder)

    def run(self, job: Job) -> Made | Failure | None:
        """Only the first rank returns the file. Any exception means that this process cannot be trusted again."""

        def on_step(done: int, total: int) -> None:
            self._progress = {job.id: done / total}
            if self._cancelled == job.id:
                raise ArgumentError("the job was cancelled")

        with tempfile.TemporaryDirectory() as folder:
            try:
                with self._team.failing_together():
                    request, output = self._checked(job, folder)[0], Path(folder, "result" + job.suffix)
                    result = self._session.generate(request, output=output, on_step=on_step)
            except MindsdError as error:
                failure = _failure(error, folder)
            else:
                return Made(output.read_bytes(), result.to_dict()) if self._team.writes else None
        free_memory()  # Not in the handler, where the traceback still holds the job's tensors.
        if self._session.resolved.device.type != "cpu":
            torch.accelerator.synchronize()  # It raises after an error that would fail every later job too.
        return failure

    def progress(self, job_id: str) -> float:
        return self._progress.get(job_id, 0.0)

    def cancel(self, job_id: str) -> None:
        self._cancelled = job_id

    def _checked(self, job: Job, folder: str) -> tuple[Request, dict[str, Any]]:
        """The request with its files, and the settings that it will run with."""
        session, files = self._session, {}
        for key, content in job.uploads.items():
            # Pillow reads what is named like a picture, and FFmpeg the rest.
            files[key] = Path(folder, key + (".mp4" if content.startswith((b"\0", b"\x1a")) else ".png"))
            files[key].write_bytes(content)
        request = job.request.model_copy(update=files | _AS_A_ROW)
        if not (makes_video := session.caller(request).makes_video) and job.is_video:
            raise ArgumentError("this model makes images; send the request to /v1/images/generations")
        if makes_video and not job.is_video:
            request = request.model_copy(update={"frames": 1})
        if job.seconds:
            request = Request.read(dict(request) | {"frames": self._frames_for(job.seconds, request)})
        self._limits.check(request.settings())
        session.check([request])
        session.check_formats([request], [job.suffix], None)
        self._limits.check(settings := session.caller(request).prepare(request, self._limits.check).settings)
        # The LoRAs come last, since checking their fit is not safe beside a running job. `generate` does it.
        return request.model_copy(update={"lora": self._loras(job.loras)}), settings

    def _frames_for(self, seconds: float, request: Request) -> int:
        """A video VAE stores the first frame alone, so a model whose usual length is odd needs one more."""
        request = request.model_copy(update={"frames": None})
        usual = self._session.caller(request).prepare(request, self._limits.check).settings
        return max(1, round(seconds * usual["fps"]) + (usual.get("frames") or 0) % 2)

    def _loras(self, texts: list[str] | None) -> tuple[Lora, ...] | None:
        """Chosen among those that the server was started with, by the names of their files."""
        if texts is None:
            return None
        if len({text.partition(":")[0] for text in texts}) < len(texts):
            raise BadKey(("lora",), "a LoRA is named twice; keep one")
        known, chosen = self._session.resolved.loras, []
        for text in texts:
            name, colon, number = text.partition(":")
            if not (named := [lora for lora in known if lora.path.stem == name]):
                names = dict.fromkeys(lora.path.stem for lora in known)
                fix = suggest(name, names) if known else "it has none, so leave this out"
                raise BadKey(("lora",), f"the server was not started with {brief(name)}; {fix}")
            chosen += [lora._replace(strength=read_strength(number, text)) if colon else lora for lora in named]
        return tuple(chosen)

    def _warm_up_request(self, defaults: Request) -> Request:
        """A short request of the default size, with the input that the model needs."""
        errors = []
        for request in _with_each_input(defaults, self._session.resolved.recipe.frames):
            try:
                self._session.check([request])
                settings = self._session.prepare(request).settings
            except MindsdError as error:
                errors.append(error)
                continue
            self._limits.check(settings)
            has_own_schedule = any(text.startswith(("sigmas", "timesteps")) for text in defaults.arg)
            is_longer = (settings.get("steps") or 0) > _WARM_UP_STEPS and not has_own_schedule
            return request.model_copy(update={"steps": _WARM_UP_STEPS}) if is_longer else request
        raise next((error for error in errors if " needs --" not in str(error)), errors[0])


def _with_each_input(defaults: Request, usual_frames: int | None) -> Iterator[Request]:
    request = defaults.model_copy(update={"prompt": defaults.prompt or "a red circle"})  # The demo takes it too.
    grey = Image.new("RGB", (defaults.width or 832, defaults.height or 480), "grey")
    yield request
    yield request.model_copy(update={"image": grey})
    yield request.model_copy(update={"video": [grey] * (defaults.frames or usual_frames or 17)})
    yield defaults


def _failure(error: MindsdError, folder: str) -> Failure:
    message = str(error).replace(f"{folder}/", "").removeprefix("request:1: ")
    return Failure("out_of_memory" if isinstance(error, OutOfMemoryError) else "invalid_request", message)
