"""What passes between the HTTP application and the replicas."""

import uuid
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from mindsd_kit.generation.request import Request


@dataclass(frozen=True)
class Job:
    """A request that names nothing on the server. The worker adds the files."""

    request: Request
    suffix: str  # of the result
    is_video: bool
    uploads: dict[str, bytes] = field(default_factory=dict)  # by the request's key
    loras: list[str] | None = None  # each `NAME[:STRENGTH]`
    seconds: float | None = None  # in place of the request's frames
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class Made(NamedTuple):
    content: bytes
    details: dict[str, Any]  # as in `mindsd generate --json`


class Failure(NamedTuple):
    code: str
    message: str


class ReplicaLost(Exception):
    """The replica died while it had the job."""


class Replicas(Protocol):
    async def model_name(self) -> str:
        """Waits until a replica is ready."""

    async def is_healthy(self) -> bool: ...

    async def check(self, job: Job) -> dict[str, Any] | Failure:
        """The settings that the job would run with, or none while no replica answers. It never waits for a job."""

    def run(self, job: Job) -> AsyncGenerator[float | Made | Failure, None]:
        """The progress from 0 to 1, and then the outcome. Closing it cancels the job."""
