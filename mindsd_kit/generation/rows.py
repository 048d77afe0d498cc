"""The requests of a command: one for each `--seed`, or for each row of a `--prompts` file. Needs no torch."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mindsd_kit.config.checked import BadKey, clean_key, unknown_key
from mindsd_kit.errors import ArgumentError, brief
from mindsd_kit.generation.io import media
from mindsd_kit.generation.io.output_files import can_encode
from mindsd_kit.generation.io.prompts_file import MAX_ROWS, read_lines
from mindsd_kit.generation.io.prompts_table import NOTES
from mindsd_kit.generation.request import ALIASES, INPUTS, SETTINGS, Problems, Request
from mindsd_kit.loading.lora_spec import Lora

logger = logging.getLogger("mindsd_kit.notes")

_KEYS = ALIASES | {"prompt_en": "prompt", "prompts": "prompt"}
_VBENCH_LABELS = ("dimension", "auxiliary_info")  # These say how to score a video, and not how to make it.


def read_requests(from_flags: Sequence[Request], prompts: Path | None = None) -> list[Request]:
    """`from_flags` has a request for each seed, and gives the rows their defaults. A row's image is not opened."""
    defaults = from_flags[0]
    if isinstance(defaults.image, Path):
        media.read_image(defaults.image, "--image")
    if isinstance(defaults.video, Path):
        media.read_video(defaults.video, "--video", 1)
    if prompts is None:
        return list(from_flags)

    requests, problems, takes_default_prompt = [], Problems(), False
    names: dict[str, Request] = {}
    notes: dict[str, None] = {}
    for line, parse in read_lines(prompts, _key_of):
        with problems.at(prompts, line):
            pairs = parse()
            notes |= {key: None for key, _ in pairs if NOTES.fullmatch(key)}
            row = clean_row([pair for pair in pairs if pair[0] not in notes], prompts.parent)
            request = Request(**{**dict(defaults), **row, "file": prompts, "line": line})
            if request.name and (first := names.setdefault(request.name.casefold(), request)) is not request:
                raise ArgumentError(f"the name {brief(request.name)} is on line {first.line} too; give each its own")
            takes_default_prompt |= "prompt" not in row
            has_one_seed = "seed" in row or len(from_flags) == 1
            requests += [request] if has_one_seed else [_with_seed(request, each.seed) for each in from_flags]
        if len(requests) > MAX_ROWS:
            raise ArgumentError(f"{prompts} with each --seed is over the limit of {MAX_ROWS:,} rows; split the batch")
    problems.raise_any()
    if notes:
        logger.info(f"{prompts}: leaving out the notes under {brief(list(notes))[1:-1]}")
    if defaults.prompt is not None and not takes_default_prompt:
        raise ArgumentError(f"--prompt is not used, since every row of {prompts} has its own; leave it out")
    return requests


def _with_seed(request: Request, seed: int) -> Request:
    name = request.name and f"{request.name.removesuffix(request.suffix)}-seed{seed}{request.suffix}"
    return request.model_copy(update={"seed": seed, "name": name})


def _key_of(written: str) -> str:
    key = _KEYS.get(clean_key(written), clean_key(written))
    if key not in (known := [*SETTINGS, "size"]):
        raise unknown_key(written, known)
    return key


def clean_row(pairs: list[tuple[str, object]], folder: Path) -> dict[str, Any]:
    row: dict[str, Any] = {}
    loras: list[Lora] = []
    is_vbench = any(written == "prompt_en" for written, _ in pairs)
    for written, value in pairs:
        if is_vbench and written in _VBENCH_LABELS:
            continue
        key = _key_of(written)
        # Exported tables write an empty cell as null or "". An empty negative prompt does mean something.
        if value is None or (isinstance(value, str) and not value.strip() and key != "negative_prompt"):
            continue
        if key in (*INPUTS, "lora") and not all(map(can_encode, map(str, value if type(value) is list else [value]))):
            raise BadKey((key,), f"{brief(value)} has a character that file names here cannot hold; remove it")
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
    for key in INPUTS:
        if isinstance(path := row.get(key), str):
            row[key] = folder / os.path.expanduser(path)
    return row


def _sides(size: object) -> dict[str, object]:
    if not (isinstance(size, str) and (sides := re.fullmatch(r"\s*(\d+)\s*[xX×*]\s*(\d+)\s*", size))):
        raise BadKey(("size",), f'{brief(size)} is not valid; write the width, then the height, as in "832x480"')
    return {"width": sides[1], "height": sides[2]}
