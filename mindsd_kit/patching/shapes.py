"""The attention calls that a patched model will make, read from its modules without running or moving it."""

from typing import Any

from mindsd_kit.errors import UnsupportedModelError
from mindsd_kit.models import Family, find_modules
from mindsd_kit.patching import upstream
from mindsd_kit.patching.blocks import execution_device
from mindsd_kit.sparse.warmup import Shape


def attention_shapes(model: Any, family: Family, ranks: int = 1) -> list[Shape]:
    """Each distinct one. A UNet has several head sizes, and a model split by `device_map` several devices."""
    context = upstream.context_of(model)
    ranks = ranks if context is None else context.ulysses_degree
    shapes = []
    for module in find_modules(model, family.self_attention):
        if (head_shape := family.head_shape(module)) is None:
            raise UnsupportedModelError(
                f"warmup cannot tell the head size of {type(module).__name__}, which lacks `heads` or `inner_dim`; "
                "run one short generation instead"
            )
        dtype = getattr(model, "dtype", None) or next(module.parameters()).dtype
        shapes.append(Shape(max(head_shape[0] // ranks, 1), head_shape[1], dtype, execution_device(model, module)))
    return list(dict.fromkeys(shapes))
