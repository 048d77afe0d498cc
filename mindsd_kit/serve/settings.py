"""What a server is started with, and the limits that it puts on requests."""

import ipaddress
import os
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from mindsd_kit.config import Config, load_config
from mindsd_kit.config.checked import Checked
from mindsd_kit.errors import ArgumentError
from mindsd_kit.generation.request import Request
from mindsd_kit.loading.spec import ModelSpec

API_KEY_VARIABLE = "MINDSD_API_KEY"


class Limits(Checked):
    body_bytes: PositiveInt = 32_000_000
    frame_pixels: PositiveInt = 50_000_000  # of an upload, or of one frame of a result
    pixels: PositiveInt = 256_000_000  # width × height × frames
    steps: PositiveInt = 200
    queue: PositiveInt = 64  # requests that wait or run
    stored_bytes: PositiveInt = 20_000_000_000
    stored_hours: PositiveFloat = 24
    outage_minutes: PositiveFloat = 30  # for which a request waits while no replica works

    def check(self, settings: dict[str, Any]) -> None:
        """A size that is not known yet counts as 1."""
        width, height, frames, steps = (settings.get(key) or 1 for key in ("width", "height", "frames", "steps"))
        self.check_value("steps", steps, "steps")
        self.check_value("frame_pixels", width * height, "width × height")
        self.check_value("pixels", width * height * frames, "width × height × frames")

    def check_value(self, limit: str, value: int, subject: str) -> None:
        if value > (most := getattr(self, limit)):
            raise ArgumentError(f"{subject} is {value:,}, which is over the limit {limit}={most}; ask for less")


class ServerSettings(Checked):
    spec: ModelSpec = ModelSpec()
    defaults: Request = Request()  # for what a request leaves open
    config: Config | None = None
    overrides: dict[str, Any] = {}  # noqa: RUF012  # of the config's keys
    replicas: PositiveInt = 1
    cpus: PositiveFloat = 1  # for each rank
    output: Path = Path("mindsd-videos")
    limits: Limits = Limits()

    @property
    def ranks(self) -> int:
        """Of one replica."""
        config = load_config(self.config, **self.overrides)
        if (ranks := config.ulysses * (2 if config.guidance_parallel else 1)) == 1 and config.shard_weights:
            raise ArgumentError("shard_weights needs a replica of several ranks; add --ulysses or --guidance-parallel")
        return ranks


def api_key() -> str | None:
    """A secret that comes from a file often ends in a newline."""
    return os.environ.get(API_KEY_VARIABLE, "").strip() or None


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
