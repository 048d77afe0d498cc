"""The weights of a safetensors file, plain or in ComfyUI's quantised formats. Only `read` touches their data."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mindsd_kit.errors import brief
from mindsd_kit.quantization.rounding import Rounded

PREFIX = "model.diffusion_model."
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_BY_ROW = {
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fn_rowwise"], _E4M3),
    "float8_e5m2": _E5M2,
    **dict.fromkeys(["int8_tensorwise", "int8_rowwise"], torch.int8),
}
_BLOCK = {"mxfp8": 32, "nvfp4": 16}  # the columns that share a scale, and the multiple that sizes are padded to
_CODE_TYPES = {**_BY_ROW, "mxfp8": _E4M3, "nvfp4": torch.uint8}
_SCALES = ("weight_scale", "scale_weight", "weight_scale_2", "pre_quant_scale")
_UNUSED = ("input_scale", "scale_input", "comfy_quant")  # We scale each token by its own values.
_NVFP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_LONGEST_JSON = 2**24


class FormatError(ValueError):
    """What is wrong with a file, as a clause."""


@dataclass(frozen=True)
class StoredMatrix:
    """Some rows of a weight matrix, as a file holds them.

    Attributes:
        format: ComfyUI's name for it, or None for a plain matrix.
        rows: the stored rows that it consists of, or None for all. Converters split and reorder fused layers.
        columns: how many of the stored columns are not padding, or None for all.
        may_multiply: false where the file asks for this layer's product in full precision.
    """

    name: str
    weight: torch.Tensor
    format: str | None = None
    scales: Mapping[str, torch.Tensor] = field(default_factory=dict)
    rotation: int = 0
    may_multiply: bool = True
    rows: torch.Tensor | None = None
    columns: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        columns = self.columns or self.weight.shape[1] * (2 if self.format == "nvfp4" else 1)
        return len(self.weight if self.rows is None else self.rows), columns

    def select(self, rows: torch.Tensor | slice) -> "StoredMatrix":
        return replace(self, rows=(torch.arange(len(self.weight)) if self.rows is None else self.rows)[rows])

    def without_padding(self, shape: torch.Size) -> "StoredMatrix":
        """Itself, unless it is a whole matrix of that shape with its format's padding."""
        multiple = _BLOCK.get(self.format or "", 1)
        is_padded = self.shape == tuple(math.ceil(size / multiple) * multiple for size in shape) != tuple(shape)
        if is_padded and self.shape[0] == len(self.weight):
            return replace(self.select(slice(shape[0])), columns=shape[1])
        return self

    def read(self, on_meta: bool = False) -> torch.Tensor | Rounded:
        """FP8 and INT8 stay codes. These and plain weights stay views of the file, unless their rows were reordered."""
        is_kept = self.format in _BY_ROW and "pre_quant_scale" not in self.scales
        if on_meta:
            empty = torch.empty(self.shape, dtype=torch.int8 if is_kept else torch.float32, device="meta")
            scale = empty.new_empty(len(empty), 1, dtype=torch.float32)
            return Rounded(empty, scale, _BY_ROW[str(self.format)], self.rotation) if is_kept else empty
        if self.format is None:
            values = self._own_rows(self.weight)
            return values.float() * self._finite(self.scales["weight_scale"]) if self.scales else values
        if self.format in _BLOCK:
            values = self._read_blocks()
        else:
            scale = self._finite(self.scales["weight_scale"]).reshape(-1, 1).expand(len(self.weight), 1)
            codes = self._own_rows(self.weight.view(torch.int8))
            rounded = Rounded(codes, self._own_rows(scale).contiguous().clone(), _BY_ROW[self.format], self.rotation)
            if is_kept:
                return rounded
            values = rounded.widened(torch.float32)
        if (smoothing := self.scales.get("pre_quant_scale")) is not None:  # ComfyUI multiplies the input by it.
            values[:, : smoothing.numel()] *= self._finite(smoothing).flatten()
        return values[:, : self.shape[1]]

    def _read_blocks(self) -> torch.Tensor:
        codes, block = self._own_rows(self.weight.view(torch.uint8)), _BLOCK[str(self.format)]
        # The scales lie in tiles of 128 rows and 4 blocks, in the order that NVIDIA's kernels read them.
        tiled = self.scales["weight_scale"].view(torch.uint8).view(math.ceil(len(self.weight) / 128), -1, 32, 4, 4)
        scale = self._own_rows(tiled.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)[: len(self.weight)])
        if self.format == "mxfp8":
            values, scale = codes.view(_E4M3).float(), torch.exp2(scale.float() - 127)
        else:
            table = torch.tensor(_NVFP4_VALUES, dtype=torch.float32)
            pairs = torch.cartesian_prod(table, table)  # The even column is the high half of a byte.
            values = torch.nn.functional.embedding(codes.int(), pairs).flatten(1)
            scale = scale.view(_E4M3).float() * self.scales["weight_scale_2"].float()
        blocks = values.unflatten(1, (-1, block))
        return blocks.mul_(self._finite(scale[:, : blocks.shape[1], None])).flatten(1)

    def _own_rows(self, x: torch.Tensor) -> torch.Tensor:
        if self.rows is None:
            return x
        first, count = int(self.rows[0]), len(self.rows)
        return x[first : first + count] if torch.equal(self.rows, torch.arange(first, first + count)) else x[self.rows]

    def _finite(self, scale: torch.Tensor) -> torch.Tensor:
        if not scale.float().isfinite().all():
            raise FormatError(f"the scales of {self.name} are not finite")
        return scale.float()


def stored_weights(
    tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None
) -> dict[str, torch.Tensor | StoredMatrix]:
    """The file's tensors, with each weight matrix joined to its scales, and without the markers of their formats."""
    listed = _listed_formats((metadata or {}).get("_quantization_metadata"))
    old_marker = next((x for name, x in tensors.items() if name.rpartition(".")[2] == "scaled_fp8"), None)
    layers: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if part != "scaled_fp8" and not name.endswith("comfy_attention.config"):
            layers.setdefault(layer, {})[part] = tensor

    found: dict[str, torch.Tensor | StoredMatrix] = {}
    for layer, parts in layers.items():
        settings = listed.get(layer.removeprefix(PREFIX))
        if settings is None and "comfy_quant" in parts:
            marker = parts["comfy_quant"].flatten()[: _LONGEST_JSON + 1].view(torch.uint8)
            settings = _json_object(marker.numpy().tobytes(), f"{layer}.comfy_quant")
        if settings is None and old_marker is not None and not listed and "scale_weight" in parts:
            name = "float8_e5m2" if old_marker.dtype == _E5M2 else "float8_e4m3fn"
            settings = {"format": name, "full_precision_matrix_mult": old_marker.numel() == 2}
        own = {part: x for part, x in parts.items() if part not in (*_SCALES, *_UNUSED)}
        found |= {f"{layer}.{part}".removeprefix("."): x for part, x in own.items()}
        if matrix := _matrix(layer, parts, settings):
            found[f"{layer}.weight"] = matrix
    return found


def _listed_formats(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    layers = _json_object(text, "_quantization_metadata").get("layers")
    if not isinstance(layers, dict) or not all(isinstance(each, dict) for each in layers.values()):
        raise FormatError("its _quantization_metadata does not give each layer's format")
    return {name.removeprefix(PREFIX): settings for name, settings in layers.items()}


def _json_object(text: str | bytes, name: str) -> dict[str, Any]:
    try:
        value = json.loads(text) if len(text) <= _LONGEST_JSON else None
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise FormatError(f"its {name} is not a JSON object of at most 16 MB")
    return value


def _matrix(layer: str, parts: dict[str, torch.Tensor], settings: dict[str, Any] | None) -> StoredMatrix | None:
    """None where the layer has no weight matrix."""
    scales = {"weight_scale" if part == "scale_weight" else part: parts[part] for part in _SCALES if part in parts}
    weight = parts.get("weight")
    is_wide = weight is not None and weight.ndim == 2 and weight.is_floating_point() and weight.itemsize > 1
    if is_wide and len(scales) == 1 and "scale_weight" in parts and parts["scale_weight"].numel() == 1:
        return StoredMatrix(layer, parts["weight"], scales=scales)  # The old layout scales unquantised layers too.
    if settings is None:
        if "qweight" in parts:
            raise FormatError(f"{layer} has a qweight, as in Nunchaku, GPTQ and AWQ files, which are not supported")
        if weight is None or (weight.is_floating_point() and not scales and (weight.itemsize > 1 or weight.ndim != 2)):
            return StoredMatrix(layer, weight) if weight is not None and weight.ndim == 2 else None
        if weight.dtype not in (_E4M3, _E5M2):  # Several formats are packed into each other dtype.
            beside = ", ".join(sorted(parts.keys() - {"weight", "bias"})) or "no scales"
            raise FormatError(f"{layer} has {weight.dtype} weights with {beside}, but no marker of their format")
        settings = {"format": str(weight.dtype).removeprefix("torch.")}
        scales.setdefault("weight_scale", torch.ones(()))  # a plain cast

    options = settings | (settings["params"] if isinstance(settings.get("params"), dict) else {})
    is_unnamed_int8 = "format" not in settings and not options.keys().isdisjoint({"convrot", "per_row"})
    name = "int8_rowwise" if is_unnamed_int8 else settings.get("format")
    if not isinstance(name, str) or name not in _CODE_TYPES:
        raise FormatError(f"{layer} has the format {brief(name)}; those supported are {', '.join(_CODE_TYPES)}")
    if unknown := sorted(parts.keys() - {"weight", "bias", *_SCALES, *_UNUSED}):
        raise FormatError(f"{layer} has a {unknown[0]}, which is no part of {name}")
    code_type = _CODE_TYPES[name]
    allowed = (code_type, torch.uint8) if code_type.is_floating_point else (code_type,)
    if weight is None or weight.ndim != 2 or weight.dtype not in allowed:
        held = "missing" if weight is None else f"{weight.dtype} of shape {list(weight.shape)}"
        raise FormatError(f"{layer} is marked as {name}, but its weight is {held}")
    rotation = options.get("convrot_groupsize", 256) if options.get("convrot") else 0
    matrix = StoredMatrix(layer, weight, name, scales, rotation, not options.get("full_precision_matrix_mult"))
    if options.get("convrot") and not (_is_group(rotation, matrix.shape[1]) and name in _BY_ROW):
        raise FormatError(
            f"{layer} is {name} with {matrix.shape[1]} columns, and cannot have convrot by {brief(rotation)}"
        )
    _check_scales(matrix)
    return matrix


def _is_group(size: object, columns: int) -> bool:
    return isinstance(size, int) and size in (4**power for power in range(1, 7)) and columns % size == 0


def _check_scales(matrix: StoredMatrix) -> None:
    (rows, columns), scales, block = matrix.shape, matrix.scales, _BLOCK.get(str(matrix.format))
    if (scale := scales.get("weight_scale")) is None:
        fits = False
    elif block:
        tiled = (128 * math.ceil(rows / 128), 4 * math.ceil(columns / block / 4))
        fits = scale.itemsize == 1 and scale.shape in (tiled, (math.prod(tiled),)) and columns % block == 0
    else:
        fits = scale.is_floating_point() and (scale.numel() == 1 or scale.shape in ((rows,), (rows, 1)))
    second, smoothing = scales.get("weight_scale_2"), scales.get("pre_quant_scale")
    fits &= (second is not None and second.numel() == 1) if matrix.format == "nvfp4" else second is None
    fits &= smoothing is None or columns - (block or 1) < smoothing.numel() <= columns
    if not fits:
        held = ", ".join(f"{name} {list(x.shape)}" for name, x in scales.items()) or "none"
        raise FormatError(f"{matrix.name} is {matrix.format} of shape {[rows, columns]}, but its scales are {held}")
