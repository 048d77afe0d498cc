"""What one request made, and the record of its settings that goes into the file."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mindsd_kit.config import Config
from mindsd_kit.errors import ArgumentError, brief
from mindsd_kit.generation.io import encoding, output_files
from mindsd_kit.generation.request import INPUTS, Request
from mindsd_kit.loading.load import LoadedModel
from mindsd_kit.loading.resolve import ResolvedSpec
from mindsd_kit.patching.features.weights_note import note_of
from mindsd_kit.sparse.report import Report


@dataclass(frozen=True, eq=False)
class Result:
    """An image or a video. `settings` has what it was made with, and `report` what the patch did."""

    shape: tuple[int, int, int]  # frames, height, width
    seed: int
    settings: dict[str, Any]
    device: str
    dtype: str
    seconds: float
    report: Report
    _clip: encoding.Clip | None = field(repr=False)

    @property
    def frames(self) -> np.ndarray | None:
        """uint8 `[frames, height, width, 3]`. None if they went straight into a file."""
        return None if self._clip is None else np.asarray(self._clip.frames)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False, quality: int | None = None) -> None:
        """Writes the whole file or nothing. The name's ending picks the format, and `quality` is from 1 to 10."""
        if self._clip is None:
            raise ArgumentError("the frames went straight into the output file; to keep them, generate without output")
        write_file(self._clip, checked_output(path, overwrite, quality), overwrite, quality)

    def to_dict(self) -> dict[str, Any]:
        """What `mindsd generate --json` prints."""
        size = dict(zip(("frames", "height", "width"), self.shape, strict=True))
        facts = {name: getattr(self, name) for name in ("seed", "settings", "device", "dtype", "seconds")}
        return {**size, **facts, "report": self.report.to_dict()}


def write_file(clip: encoding.Clip, path: Path, overwrite: bool, quality: int | None) -> None:
    encoding.check_format(path.suffix, clip.default_suffix() == ".mp4", quality)
    with output_files.staging(path, overwrite) as staged:
        encoding.encode(clip, staged, path.suffix.lower(), quality)


def checked_output(path: object, overwrite: bool, quality: int | None) -> Path:
    target = output_files.as_path("output", path)
    if target.suffix.lower() not in encoding.SUFFIXES:
        raise ArgumentError(f"output {target}: end the name with {', '.join(encoding.SUFFIXES)}")
    if quality is not None and (type(quality) is not int or not 1 <= quality <= 10):
        raise ArgumentError(f"quality={brief(quality)} must be a whole number from 1 to 10")
    output_files.check_writable(target, overwrite, "output")
    return target


def model_settings(resolved: ResolvedSpec, loaded: LoadedModel) -> dict[str, Any]:
    """The model's flags that are set and that change the result, and the memory plan's choices that do."""
    spec, parts = resolved.spec, loaded.pipeline.components
    encoders = [name for name, part in parts.items() if name.startswith("text_encoder") and note_of(part)]
    files = [f"{file.component}={file.path.name}" for file in resolved.transformer_files]
    settings = {
        "scheduler": spec.scheduler and type(resolved.components["scheduler"]).__name__,
        "flow_shift": spec.flow_shift,
        "transformer": files or None,
        "quantize": spec.quantize,
        "text_encoders_in_8_bits": encoders or None,
        "vae_tiling": getattr(parts.get("vae"), "use_tiling", False) or spec.vae_tiling,
    }
    return {name: value for name, value in settings.items() if value is not None}


def metadata_of(
    request: Request, settings: dict[str, Any], resolved: ResolvedSpec, loaded: LoadedModel, config: Config
) -> dict[str, Any]:
    """Files are named without their folders, since the result may be shared."""
    inputs = {key: getattr(request, key) for key in INPUTS if getattr(request, key) is not None}
    own_function = resolved.spec.pipeline
    return {
        "prompt": request.prompt,
        "negative_prompt": request.negative_prompt,
        "seed": request.seed,
        **{key: value.name if isinstance(value, Path) else "(given in Python)" for key, value in inputs.items()},
        "model": resolved.checkpoint.name or None,
        **({"pipeline": os.path.basename(own_function)} if isinstance(own_function, str) else {}),
        "lora": [str(lora._replace(path=Path(lora.path.name))) for lora in loaded.loras or ()],
        "device": loaded.device.type,
        "dtype": str(loaded.dtype).removeprefix("torch."),
        "settings": settings,
        "config": config.to_dict(),
    }
