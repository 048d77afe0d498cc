"""Builds a diffusers model without weights, and fills it one tensor at a time, in the dtypes of `from_pretrained`."""

import bisect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate import init_empty_weights

from mindsd_kit.loading import upstream
from mindsd_kit.loading.memory import disk
from mindsd_kit.models import family_of
from mindsd_kit.patching.blocks import blocks_of
from mindsd_kit.quantization.conversion import Conversion, sampled_rows
from mindsd_kit.quantization.formats import PREFIX, StoredMatrix
from mindsd_kit.quantization.rounding import Rounded

Weights = Mapping[str, torch.Tensor | StoredMatrix]
Loaded = Callable[[str, torch.nn.Module], None]


def skeleton(model_class: Any, config: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Its parameters are meta tensors. Buffers, such as RoPE's tables, are real, since no file holds them."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with init_empty_weights(include_buffers=False):
            model = model_class.from_config(config)
    finally:
        torch.set_default_dtype(default)
    _cast_weights(model, dtype)
    return model.eval()


def cast(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Unlike `model.to`, this spares the parts that must stay in float32."""
    (_cast_weights if upstream.float32_parts(model) else torch.nn.Module.to)(model, dtype)


def _cast_weights(model: torch.nn.Module, dtype: torch.dtype) -> None:
    kept = upstream.float32_parts(model)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype if kept.isdisjoint(name.split(".")) else torch.float32)


def renamed(model: Any, weights: Weights) -> Weights:
    """A single file's weights under the model's names.

    diffusers' converters split, join and reorder the rows of matrices. They are given each matrix as a column of
    row numbers, so that nothing is read or copied, and scales follow their rows.
    """
    wanted, bare = model.state_dict(), {name.removeprefix(PREFIX): x for name, x in weights.items()}
    if bare.keys() >= wanted.keys():
        return bare
    matrices = [x for x in weights.values() if isinstance(x, StoredMatrix)]
    starts = [0, *itertools.accumulate(matrix.shape[0] for matrix in matrices)]
    numbers = iter(torch.arange(starts[-1], dtype=torch.float64)[:, None].tensor_split(starts[1:-1]))
    given = {name: next(numbers) if isinstance(x, StoredMatrix) else x for name, x in weights.items()}
    converted = upstream.name_converter(type(model))(config=model.config, checkpoint=given)
    for name, x in converted.items():
        if x.dtype == torch.float64 and x.shape[1:] == (1,):
            index = bisect.bisect(starts, int(x[0])) - 1
            converted[name] = matrices[index].select(x[:, 0].long() - starts[index])
    return converted


def first_misfit(model: torch.nn.Module, weights: Weights) -> str | None:
    for name, like in model.state_dict().items():
        if name not in weights or tuple(_cropped(weights[name], like).shape) != like.shape:
            return f"{name} of shape {list(like.shape)}"
    return None


def fill(
    model: torch.nn.Module,
    weights: Weights,
    quantize: str | None = None,
    loaded: Loaded | None = None,
    on_meta: bool = False,
) -> None:
    """Tensors that have the right dtype are not copied, so those of a mapped file stay on disk until they are used.

    Args:
        quantize: the kind that each layer is converted to as it is read.
        loaded: called with each block's name and the block, once that is complete.
        on_meta: only give the layers the form that they would get.
    """
    empty, conversion = model.state_dict(), Conversion(model, quantize and quantize.strip().lower())
    sources = {name: _cropped(weights[name], like) for name, like in empty.items()}

    def read(name: str, is_sample: bool = False) -> torch.Tensor | Rounded:
        source = sources[name]
        if not isinstance(source, StoredMatrix):
            return source.to("meta") if on_meta else source
        value = (source.select(sampled_rows(source.shape[0])) if is_sample else source).read(on_meta)
        # Rounded from the model's dtype, a weight gets the codes that `quantize` gives it after loading.
        return value if isinstance(value, Rounded) else value.to(empty[name].dtype)

    def set_tensor(name: str) -> None:
        owner, _, attribute = name.rpartition(".")
        value: Any = read(name)
        if isinstance(source := sources[name], StoredMatrix) and attribute == "weight":
            value = conversion.convert(owner, value, source.may_multiply)
        if value is not None:
            value = {attribute: value.to(empty[name].dtype).contiguous()}
            model.get_submodule(owner).load_state_dict(value, strict=False, assign=True)
        if loaded is not None:  # What has been read of the file would count as the process's memory.
            disk.release([source.weight if isinstance(source, StoredMatrix) else source])

    conversion.measure(lambda layer: read(f"{layer}.weight", is_sample=True))
    family, left = family_of(model), dict.fromkeys(empty)
    blocks = set(blocks_of(model, family)) if family else set()
    for prefix, block in [(name, module) for name, module in model.named_modules() if module in blocks]:
        for name in [name for name in left if name.startswith(f"{prefix}.")]:
            set_tensor(name)
            del left[name]
        if loaded is not None:
            loaded(prefix, block)
    for name in left:
        set_tensor(name)
    conversion.finish()


def _cropped(source: torch.Tensor | StoredMatrix, like: torch.Tensor) -> torch.Tensor | StoredMatrix:
    return source.without_padding(like.shape) if isinstance(source, StoredMatrix) else source
