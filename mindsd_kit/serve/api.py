"""The HTTP application: OpenAI's API for images and videos, as vLLM-Omni and SGLang offer it. Needs no Ray."""

import asyncio
import base64
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, Response
from starlette.exceptions import HTTPException

from mindsd_kit.errors import ArgumentError, MindsdError, brief
from mindsd_kit.serve.jobs import Jobs
from mindsd_kit.serve.messages import Failure, Job, Made, Replicas
from mindsd_kit.serve.parsing import read_jobs
from mindsd_kit.serve.settings import API_KEY_VARIABLE, ServerSettings, is_loopback
from mindsd_kit.serve.store import STOPPED, Video, VideoStore, prepare_folder

_SWEEP_SECONDS = 60
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


class _Refusal(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        self.status, self.code, self.message = status, code, message

    @classmethod
    def of(cls, failure: Failure) -> "_Refusal":
        # Clients repeat a request after a 5xx, which would not help these two.
        return cls(400 if failure.code in ("invalid_request", "out_of_memory") else 503, *failure)


class _Json(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return json.dumps(content).encode()  # In ASCII, since a message may quote text that is not valid Unicode.


def create_app(settings: ServerSettings, replicas: Replicas, api_key: str | None) -> FastAPI:
    api = _Api(settings, replicas, api_key)
    app = FastAPI(lifespan=api.lifespan, openapi_url=None)
    for kind in (_Refusal, MindsdError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    app.get("/health")(api.health)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(api.authorise)])
    v1.get("/models")(api.list_models)
    v1.post("/images/generations")(api.create_images)
    v1.post("/images/edits")(api.create_images)
    v1.post("/videos")(api.create_video)
    v1.get("/videos")(api.list_videos)
    v1.get("/videos/{video_id}")(api.get_video)
    v1.get("/videos/{video_id}/content")(api.get_content)
    v1.delete("/videos/{video_id}")(api.delete_video)
    app.include_router(v1)
    return app


class _Api:
    def __init__(self, settings: ServerSettings, replicas: Replicas, api_key: str | None) -> None:
        self._settings, self._limits, self._replicas, self._api_key = settings, settings.limits, replicas, api_key
        prepare_folder(settings.output)
        self._store, self._jobs = VideoStore(settings.output, settings.limits), Jobs(replicas, settings.limits)

    @contextlib.asynccontextmanager
    async def lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        async def sweep() -> None:
            while await asyncio.sleep(_SWEEP_SECONDS, True):
                self._store.delete_expired()

        self._model, self._started = await self._replicas.model_name(), int(time.time())
        sweeper = asyncio.create_task(sweep())
        yield
        sweeper.cancel()
        await self._jobs.cancel(*self._jobs.tasks)

    async def authorise(self, request: Request) -> None:
        if self._api_key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self._api_key.encode()):
                raise _Refusal(401, "invalid_api_key", "send the server's key, as `Authorization: Bearer KEY`")
        # Any web page can make a browser send requests to 127.0.0.1. These two headers give it away.
        elif not all(map(_is_local, ("//" + request.headers.get("host", ""), request.headers.get("origin")))):
            raise _Refusal(403, "not_local", f"without {API_KEY_VARIABLE}, this server answers only its own machine")

    async def health(self) -> Response:
        is_healthy = await self._replicas.is_healthy()
        return _Json({"status": "ok" if is_healthy else "unavailable"}, 200 if is_healthy else 503)

    async def list_models(self) -> Response:
        model = {"id": self._model, "object": "model", "created": self._started, "owned_by": "mindsd"}
        return _Json({"object": "list", "data": [model]})

    async def create_images(self, request: Request) -> Response:
        async def make() -> list[Made] | Failure:
            made = []
            for job in jobs:
                if isinstance(outcome := await self._jobs.run(job), Failure):
                    return outcome
                made.append(outcome)
            return made

        jobs, _ = await self._admit(request, is_video=False)
        task = self._jobs.start(jobs[0].id, make())
        client_gone = asyncio.ensure_future(request.receive())  # The body is read, so only a disconnect can come.
        try:
            await asyncio.wait([task, client_gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            client_gone.cancel()
            task.cancel()
        if isinstance(outcome := task.result() if task.done() and not task.cancelled() else STOPPED, Failure):
            raise _Refusal.of(outcome)
        data = [{"b64_json": base64.b64encode(content).decode(), **details} for content, details in outcome]
        return _Json({"created": int(time.time()), "output_format": jobs[0].suffix[1:], "data": data})

    async def create_video(self, request: Request) -> Response:
        if self._store.is_full:
            limit = f"stored_bytes={self._limits.stored_bytes}"
            raise _Refusal(429, "store_full", f"the videos have reached the limit {limit}; delete some, or wait")
        [job], settings = await self._admit(request, is_video=True)
        video_id, now = f"video_{job.id}", time.time_ns()
        video = {
            **{"id": video_id, "object": "video", "model": self._model, "status": "queued", "progress": 0},
            **{"created_at": now // 10**9, "created_ns": now, "completed_at": None, "expires_at": None, "error": None},
            **{"prompt": job.request.prompt, "seed": job.request.seed, "bytes": 0, **_size_and_length(settings)},
            "name": (job.request.name or video_id).removesuffix(job.request.suffix) + job.suffix,
        }
        try:
            self._store.add(video)
        except MindsdError:
            raise _Refusal(503, "not_stored", "the server could not store the request, as on a full disk") from None
        self._jobs.start(video_id, self._make_video(video, job))
        return _Json(video)

    async def list_videos(
        self,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        ids = list(self._store.videos)[:: 1 if order == "asc" else -1]
        rest = ids if after is None else ids[ids.index(self._video(after)["id"]) + 1 :]
        page = rest[:limit]
        ends = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None}
        data = [self._store.videos[video_id] for video_id in page]
        return _Json({"object": "list", "data": data, "has_more": len(rest) > limit, **ends})

    async def get_video(self, video_id: str) -> Response:
        return _Json(self._video(video_id))

    async def get_content(self, video_id: str, variant: Literal["video"] = "video") -> Response:
        if (video := self._video(video_id))["status"] != "completed":
            raise _Refusal(400, "not_completed", f"{video_id} has no content, since its status is {video['status']}")
        if not (file := self._store.content_of(video)).is_file():
            raise _Refusal(404, "not_found", f"the file of {video_id} was removed from the server")
        return FileResponse(file, filename=video["name"])

    async def delete_video(self, video_id: str) -> Response:
        self._store.delete(self._video(video_id)["id"])
        await self._jobs.cancel(video_id)
        return _Json({"id": video_id, "object": "video.deleted", "deleted": True})

    def _video(self, video_id: str) -> Video:
        if video_id not in self._store.videos:
            hours = f"{self._limits.stored_hours:g}"
            raise _Refusal(404, "not_found", f"there is no video {brief(video_id)}; videos are kept for {hours} hours")
        return self._store.videos[video_id]

    async def _admit(self, request: Request, is_video: bool) -> tuple[list[Job], dict[str, Any]]:
        """The request's jobs and their settings. The caller must start them before it awaits anything."""
        self._check_queue()
        jobs = read_jobs(await _fields(request, self._limits.body_bytes), is_video, self._settings, self._model)
        if isinstance(settings := await self._replicas.check(jobs[0]), Failure):
            raise _Refusal.of(settings)
        self._check_queue()  # Others may have come meanwhile.
        return jobs, settings

    def _check_queue(self) -> None:
        if len(self._jobs.tasks) >= self._limits.queue:
            raise _Refusal(429, "queue_full", f"the requests have reached the limit queue={self._limits.queue}; wait")

    async def _make_video(self, video: Video, job: Job) -> None:
        def on_progress(share: float) -> None:
            video.update(status="in_progress", progress=min(99, int(100 * share)))

        outcome: Made | Failure = STOPPED
        try:
            outcome = await self._jobs.run(job, on_progress)
        finally:
            if video["id"] not in self._store.videos:
                pass  # It was deleted.
            elif isinstance(outcome, Failure):
                self._store.fail(video, outcome)
            else:
                # In OpenAI's API, `seconds` is the video's length.
                details = outcome.details | {"generation_seconds": outcome.details["seconds"]}
                self._store.complete(video, outcome.content, details | _size_and_length(details["settings"]))


async def _fields(request: Request, most: int) -> list[tuple[str, Any]]:
    """Of a form or a JSON object. An upload gives its bytes."""
    too_large, size = _Refusal(413, "body_too_large", f"the body is over the limit body_bytes={most}; shrink it"), 0

    async def receive() -> Any:
        nonlocal size
        message = await request.receive()
        if (size := size + len(message.get("body", b""))) > most:
            raise too_large
        return message

    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    limited = Request(request.scope, receive)
    if request.headers.get("content-type", "").lower().startswith(_FORMS):
        async with limited.form(max_files=4, max_fields=100) as form:
            return [(key, x if isinstance(x, str) else await x.read()) for key, x in form.multi_items()]
    try:
        fields = json.loads(await limited.body())
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ArgumentError('the body is no JSON object; send one such as {"prompt": "a cat"}, or multipart/form-data')
    return list(fields.items())


def _size_and_length(settings: dict[str, Any]) -> Video:
    width, height, frames, fps = map(settings.get, ("width", "height", "frames", "fps"))
    return {"size": width and height and f"{width}x{height}", "seconds": frames and fps and f"{frames / fps:g}"}


def _is_local(url: str | None) -> bool:
    try:
        return url is None or is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, _Refusal):
        status, code, message = error.status, error.code, error.message
    elif isinstance(error, HTTPException):
        status, code, message = error.status_code, "invalid_request", error.detail
    elif isinstance(error, RequestValidationError):
        status, code, message = 400, "invalid_request", f"{error.errors()[0]['loc'][-1]}: {error.errors()[0]['msg']}"
    else:
        status, code, message = 400, "invalid_request", str(error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return _Json({"error": {"message": message, "type": kind, "code": code, "param": None}}, status)
