"""What to generate: one job from the flags, or one for each row of a `--prompts` file. Needs no torch."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from mindsd_kit.config.checked import BadKey, Checked, clean_key, unknown_key
from mindsd_kit.demo.vocabulary import parse_prompt
from mindsd_kit.errors import ArgumentError, MindsdError, brief
from mindsd_kit.generation.io import media
from mindsd_kit.generation.io.encoding import SUFFIXES
from mindsd_kit.generation.io.prompts_file import read_lines
from mindsd_kit.generation.io.prompts_table import NOTES
from mindsd_kit.loading.lora_spec import Lora
from mindsd_kit.loading.options import MAX_FRAMES, MAX_GUIDANCE, MAX_SEED, MAX_SIDE, MAX_STEPS, PipelineOptions, flag_of

logger = logging.getLogger("mindsd_kit.notes")

MAX_PROMPT_LENGTH = 20_000
_MAX_PROBLEMS = 10
_ALIASES = {"num_frames": "frames", "num_inference_steps": "steps", "guidance_scale": "guidance"}
_ALIASES |= {"prompt_en": "prompt", "prompts": "prompt"}
_VBENCH_LABELS = ("dimension", "auxiliary_info")  # These say how to score a video, and not how to make it.


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


def _file_name(value: object) -> str:
    name = str(value).strip() if type(value) in (str, int) else ""
    if not re.fullmatch(r"[^./\\\x00-\x1f\x7f][^/\\\x00-\x1f\x7f]*", name) or len(name.encode(errors="replace")) > 200:
        raise ValueError("write a file's name of at most 200 bytes, without a folder or a leading dot")
    return name


_Number = BeforeValidator(_not_boolean)
_Text = Annotated[str, Field(max_length=MAX_PROMPT_LENGTH)]


class Job(Checked):
    """One generation. None leaves a setting to the recipe."""

    prompt: _Text | None = None
    negative_prompt: _Text | None = None
    image: Path | None = None
    seed: Annotated[int, Field(ge=0, le=MAX_SEED), _Number] = 0
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS), _Number] | None = None
    height: Annotated[int, Field(ge=1, le=MAX_SIDE), _Number] | None = None
    width: Annotated[int, Field(ge=1, le=MAX_SIDE), _Number] | None = None
    frames: Annotated[int, Field(ge=1, le=MAX_FRAMES), _Number] | None = None
    guidance: Annotated[float, Field(ge=0, le=MAX_GUIDANCE), _Number] | None = None
    video: Path | None = None
    last_image: Path | None = None
    lora: tuple[Lora, ...] | None = None  # in place of the flags' LoRAs
    name: Annotated[str, BeforeValidator(_file_name)] | None = None  # of a row's file
    file: Path | None = None  # with `line`, where the row was written
    line: int | None = None

    @property
    def suffix(self) -> str:
        """Of the name, if that names a format."""
        suffix = os.path.splitext(self.name or "")[1]
        return suffix if suffix.lower() in SUFFIXES else ""

    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in SETTINGS}


SETTINGS = [key for key in Job.model_fields if key not in ("file", "line")]
_PATHS = ("image", "video", "last_image")


def read_jobs(options: PipelineOptions, prompts: Path | None = None) -> list[Job]:
    """The checked jobs. The flags are the defaults of each row. A row's image is not opened before it runs."""
    defaults = {key: getattr(options, key) for key in SETTINGS if key not in ("last_image", "lora", "name")}
    try:
        single = Job(**defaults)
    except BadKey as error:
        raise ArgumentError(f"{flag_of(str(error.path[0]))}: {error.problem}") from None
    if options.image is not None:
        media.read_image(options.image, "--image")
    if options.video is not None:
        media.read_video(options.video, "--video", 1)
    if prompts is None:
        _check_demo_prompt(options, single)
        return [single]

    jobs, problems, takes_default_prompt = [], Problems(), False
    names: dict[str, Job] = {}
    notes: dict[str, None] = {}
    for line, parse in read_lines(prompts, _key_of):
        with problems.at(prompts, line):
            pairs = parse()
            notes |= {key: None for key, _ in pairs if NOTES.fullmatch(key)}
            row = _clean_row([pair for pair in pairs if pair[0] not in notes], prompts.parent)
            job = Job(**{**defaults, **row}, file=prompts, line=line)
            if job.prompt is None and job.image is None and job.video is None:
                raise ArgumentError('the row has no prompt; add "prompt": "..."')
            _check_demo_prompt(options, job)
            if job.name and (first := names.setdefault(job.name.casefold(), job)) is not job:
                raise ArgumentError(f"the name {brief(job.name)} is on line {first.line} too; give each row its own")
            takes_default_prompt |= "prompt" not in row
            jobs.append(job)
    problems.raise_any()
    if notes:
        logger.info(f"{prompts}: leaving out the notes under {brief(list(notes))[1:-1]}")
    if options.prompt is not None and not takes_default_prompt:
        raise ArgumentError(f"--prompt is not used, since every row of {prompts} has its own; leave it out")
    return jobs


class Problems:
    """Collects the mistakes in a file, so that one run shows several."""

    def __init__(self) -> None:
        self._found: list[str] = []

    @contextlib.contextmanager
    def at(self, file: Path | None, line: int | None) -> Iterator[None]:
        try:
            yield
        except MindsdError as error:
            if len(self._found) == _MAX_PROBLEMS:
                self._found.append(f"and more, from line {line} on")
                self.raise_any()
            self._found.append(str(error) if file is None else f"{file}:{line}: {error}")

    def raise_any(self) -> None:
        if self._found:
            raise ArgumentError("\n".join(self._found)) from None


def _check_demo_prompt(options: PipelineOptions, job: Job) -> None:
    if options.model is None and options.pipeline is None and job.prompt is not None:
        parse_prompt(job.prompt)


def _key_of(written: str) -> str:
    key = _ALIASES.get(clean_key(written), clean_key(written))
    if key not in (known := [*SETTINGS, "size"]):
        raise unknown_key(written, known)
    return key


def _clean_row(pairs: list[tuple[str, object]], folder: Path) -> dict[str, object]:
    row: dict[str, object] = {}
    loras: list[Lora] = []
    is_vbench = any(written == "prompt_en" for written, _ in pairs)
    for written, value in pairs:
        if is_vbench and written in _VBENCH_LABELS:
            continue
        key = _key_of(written)
        # Exported tables write an empty cell as null or "". An empty negative prompt does mean something.
        if value is None or (isinstance(value, str) and not value.strip() and key != "negative_prompt"):
            continue
        if key == "lora":
            texts: list[Any] = value if type(value) is list else [value]
            if not all(isinstance(text, str) for text in texts):
                raise BadKey((key,), f'{brief(value)} is not valid; write "FILE" or "FILE:0.7", or a list of them')
            row[key] = loras
            loras += (Lora.parse(text, folder) for text in texts)
            continue
        for name, part in _sides(value).items() if key == "size" else [(key, value)]:
            if name in row:
                raise BadKey((name,), "set twice; keep one")
            row[name] = part
    for key in _PATHS:
        if isinstance(path := row.get(key), str):
            row[key] = folder / os.path.expanduser(path)
    return row


def _sides(size: object) -> dict[str, object]:
    if not (isinstance(size, str) and (sides := re.fullmatch(r"\s*(\d+)\s*[xX×*]\s*(\d+)\s*", size))):
        raise BadKey(("size",), f'{brief(size)} is not valid; write the width, then the height, as in "832x480"')
    return {"width": sides[1], "height": sides[2]}
