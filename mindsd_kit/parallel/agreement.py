"""What keeps the ranks of a generation in step: equal inputs, and nothing on the model that decides by itself."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mindsd_kit.errors import ArgumentError, ConfigError
from mindsd_kit.parallel.groups import Group
from mindsd_kit.patching import upstream

_SAMPLES = 251
_ROUNDING = 0.1  # Encoders may round differently on two devices. Two seeds differ by 1.4.


def check_companions(key: str, pipeline: object, model: Any) -> None:
    if upstream.context_of(model) is not None:
        raise ConfigError(f"{key}: enable_parallelism was already called, which works as it is; remove the key")
    if upstream.has_cache_dit(pipeline) or upstream.has_cache_dit(model) or upstream.has_deciding_cache(model):
        raise ConfigError(
            f"{key}: {type(model).__name__} has a cache that would let each rank skip other steps; "
            "disable it, and use the `cache` key, whose ranks decide together"
        )


def check_inputs(key: str, groups: Sequence[Group], inputs: Mapping[str, torch.Tensor]) -> None:
    """Raises on all ranks alike. Another seed would give a patchwork, and another size a collective that never ends."""
    seen: list[dict[str, Any]] = [{name: (x.shape, _sample(x)) for name, x in inputs.items()}]
    for group in groups:
        seen = [each for rank in group.gather_objects(seen) for each in rank]
    first, *others = seen
    for other in others:
        for name in sorted({*first, *other}):
            (shape, ours), (other_shape, theirs) = (each.get(name, (None, None)) for each in (first, other))
            if shape != other_shape or (ours - theirs).norm() > _ROUNDING * ours.norm():
                raise ArgumentError(
                    f"{key}: the ranks that share this generation got different `{name}`; give each the same prompt, "
                    "size and seed, as in generator=torch.Generator().manual_seed(0)"
                )


def _sample(x: torch.Tensor) -> torch.Tensor:
    if x.is_meta:
        return torch.zeros(0, device="cpu")
    return x.flatten()[:: x.numel() // _SAMPLES | 1].to("cpu", torch.float32, copy=True)
