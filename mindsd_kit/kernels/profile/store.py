"""A profile's file. Whatever goes wrong with it costs only a new measurement."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import re
import uuid
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal

import filelock
import torch
from pydantic import BaseModel

import mindsd_kit
from mindsd_kit.kernels import native
from mindsd_kit.kernels.profile.records import KernelTiming, PlanningTiming, Timing

FOLDER_VARIABLE = "MINDSD_CACHE_DIR"
_LIBRARIES = ("triton", "torch_npu", "flash_attn", "flash_attn_3", "sageattention", "xformers")
_MOST_BYTES = 2**22
_LOCK_SECONDS = 300  # Another process may be compiling.


class Profile(BaseModel):
    version: Literal[1] = 1
    machine: dict[str, str]
    timings: dict[str, list[KernelTiming | PlanningTiming]] = {}  # by what was timed; one for each size


class ProfileFile:
    """There is one for each kind of device and set of library versions."""

    def __init__(self, device: torch.device) -> None:
        self.machine = {"device": _device_name(device), **_versions()}
        if device.type == "cpu":
            isa = "none" if native.why_missing() else native.instruction_set()
            self.machine |= {"threads": str(torch.get_num_threads()), "instruction_set": isa}
        name = "-".join(re.findall(r"[a-z0-9]+", self.machine["device"].lower()))[:60]
        digest = hashlib.sha256(json.dumps(self.machine).encode()).hexdigest()[:12]
        self.path = cache_folder() / f"profile-{name}-{digest}.json"

    def read(self) -> Profile:
        """An empty profile, if the file is missing, damaged or another machine's."""
        with contextlib.suppress(OSError, ValueError):
            status = self.path.stat()
            if 0 < status.st_size <= _MOST_BYTES:
                profile = _parse(self.path, status.st_ino, status.st_mtime_ns, status.st_size)
                if profile.machine == self.machine:
                    return profile
        return Profile(machine=self.machine)

    def add(self, key: str, timing: Timing) -> None:
        """Replaces the file whole, or raises OSError. The caller holds the lock."""
        timings = self.read().timings
        others = [each for each in timings.get(key, ()) if (each.tokens, each.heads) != (timing.tokens, timing.heads)]
        profile = Profile.model_validate({"machine": self.machine, "timings": {**timings, key: [*others, timing]}})
        staged = self.path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            staged.write_text(profile.model_dump_json(indent=1), encoding="utf-8")
            staged.replace(self.path)
        finally:
            staged.unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Processes measure one at a time, so the others find the result. Without a lock, each measures alone."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS))
            yield


def cache_folder() -> Path:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mindsd-kit")
    return Path(os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or usual))


@functools.lru_cache(maxsize=8)
def _parse(path: Path, *signs_of_change: int) -> Profile:
    return Profile.model_validate_json(path.read_bytes())


@functools.cache
def _device_name(device: torch.device) -> str:
    if name_of := getattr(getattr(torch, device.type, None), "get_device_name", None):
        return str(name_of(device))
    if device.type != "cpu":
        return device.type
    with contextlib.suppress(OSError, IndexError):
        return str(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0])
    return platform.processor() or platform.machine()


@functools.cache
def _versions() -> dict[str, str]:
    found = {"mindsd_kit": mindsd_kit.__version__, "torch": str(torch.__version__)}
    for package in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
