"""What a search has measured, kept in a folder so that it can resume."""

import ast
import contextlib
import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter

from mindsd_kit.errors import ArgumentError, brief
from mindsd_kit.evaluate.tune.search import Measurement
from mindsd_kit.evaluate.tune.space import Point
from mindsd_kit.evaluate.wording import counted
from mindsd_kit.generation.io.output_files import STAGING_PREFIX, check_writable, replacing

VERSION = 1
_INDEX = "state.json"
_MAX_BYTES = 1_000_000
MODEL, MACHINE = "model", "device, threads or library versions"

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Entry(BaseModel):
    psnr: Annotated[float, Field(allow_inf_nan=False)] | None  # None is infinite
    seconds: _Positive | None  # None: it was timed on another MACHINE
    spread: tuple[_Positive, _Positive] = (1, 1)


class _Saved(BaseModel):
    version: int = VERSION
    identity: dict[str, str]
    target: float
    measurements: dict[str, _Entry] = {}
    inherited: list[str] | None = None  # measured by a search that took another path, so they are tried first


class SearchState:
    """Measurements, and the dense results that later ones are compared with. With no folder, in memory.

    Args:
        reproduces: says whether the model still gives a dense result that the state holds.
    """

    def __init__(
        self, folder: Path | None, identity: dict[str, str], target: float, reproduces: Callable[["SearchState"], bool]
    ) -> None:
        self._folder = folder
        self._saved = _Saved(identity=identity, target=target, inherited=[])
        self._references: dict[str, np.ndarray] = {}
        self.news: list[str] = []
        if folder is None:
            return
        try:
            folder.mkdir(exist_ok=True)
            earlier = _read(folder) if (folder / _INDEX).exists() else None
            if earlier is None and any(not path.name.startswith(".") for path in folder.iterdir()):
                raise ArgumentError(f"the state folder {folder} holds other files; name a new or empty folder")
        except OSError as error:
            raise ArgumentError(f"the state folder {folder} cannot be used: {error.strerror}; name another") from None
        check_writable(folder / _INDEX, overwrite=True, name="the state file")
        if earlier is not None and earlier.measurements:
            self._resume(earlier, reproduces)
        self._write()

    def _resume(self, earlier: _Saved, reproduces: Callable[["SearchState"], bool]) -> None:
        saved = self._saved
        changed = [name for name, value in saved.identity.items() if earlier.identity.get(name) != value]
        foreign = [name for name in changed if name != MACHINE]
        # Another library version may name the same model's parts and settings differently.
        if foreign and not (set(changed) == {MODEL, MACHINE} and reproduces(self)):
            raise ArgumentError(
                f"since the search in {self._folder} began, the {' and the '.join(foreign)} changed; "
                f"undo that, or delete the folder {self._folder} to start again"
            )
        saved.measurements, saved.inherited = earlier.measurements, earlier.inherited
        self.news.append(f"Resuming after {counted(len(saved.measurements), 'generation')}, from {self._folder}")
        if earlier.target != saved.target:
            self.news.append(f"The target was {earlier.target:g} dB, so the search starts over, and reuses what fits")
        if MACHINE in changed:
            self.news.append(f"The {MACHINE} changed, so the search keeps the saved PSNRs, and times again")
            for entry in saved.measurements.values():
                entry.seconds = None

    def get(self, call: str, point: Point | None) -> Measurement | None:
        if (entry := self._saved.measurements.get(_name(call, point))) is None:
            return None
        return Measurement(math.inf if entry.psnr is None else entry.psnr, entry.seconds or math.nan, entry.spread)

    def add(self, call: str, point: Point | None, measurement: Measurement) -> None:
        psnr, seconds, spread = measurement
        entry = _Entry(psnr=None if psnr == math.inf else psnr, seconds=seconds, spread=spread)
        self._saved.measurements[_name(call, point)] = entry
        self._write()

    def inherited(self, call: str) -> list[Point]:
        return [point for name in self._saved.inherited or () if name.startswith(call) and (point := _point(name))]

    def reference(self, call: str) -> np.ndarray | None:
        if self._folder is None:
            return self._references.get(call)
        try:
            return np.load(self._folder / f"dense-{call}.npy", mmap_mode="c")
        except (OSError, ValueError, EOFError):  # It can be generated again.
            return None

    def add_reference(self, call: str, pixels: np.ndarray) -> None:
        if self._folder is None:
            self._references[call] = pixels
            return
        with replacing(self._folder / f"dense-{call}.npy") as file:
            np.save(file, pixels)

    def _write(self) -> None:
        if self._folder is not None:
            with replacing(self._folder / _INDEX) as file:
                file.write(self._saved.model_dump_json(indent=1).encode())


def discard(folder: Path) -> None:
    """Remove what a search put there, and then the folder if that was all."""
    with contextlib.suppress(OSError):
        for file in (folder / _INDEX, *folder.glob("dense-*.npy")):
            file.unlink()
        for staging in folder.glob(f"{STAGING_PREFIX}*"):  # left by a process that was killed as it wrote
            shutil.rmtree(staging)
        folder.rmdir()


def _name(call: str, point: Point | None) -> str:
    return f"{call} {point and tuple(point)}"


def _point(name: str) -> Point | None:
    fields = ast.literal_eval(name.partition(" ")[2])
    return fields and TypeAdapter(Point).validate_python(fields)


def _migrated(saved: _Saved) -> _Saved:
    """Earlier releases left the last fields of a point out, and the first of them recorded no `inherited`."""
    names = {name: _name(name.partition(" ")[0], _point(name)) for name in saved.measurements}
    saved.inherited = [names[name] for name in (names if saved.inherited is None else saved.inherited)]
    saved.measurements = {names[name]: entry for name, entry in saved.measurements.items()}
    return saved


def _read(folder: Path) -> _Saved:
    start_again = f"delete the folder {folder} to start again"
    with (folder / _INDEX).open("rb") as file:
        text = file.read(_MAX_BYTES)
    try:
        data = json.loads(text)
        if (version := data["version"]) == VERSION:
            return _migrated(_Saved.model_validate(data))
    except (ValueError, SyntaxError, KeyError, TypeError, RecursionError):
        raise ArgumentError(f"{folder / _INDEX} is damaged; {start_again}") from None
    raise ArgumentError(
        f"{folder / _INDEX} has version {brief(version)}, and this release reads {VERSION}; {start_again}"
    )
