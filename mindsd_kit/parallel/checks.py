"""What is refused before ranks share a generation. All but `check_inputs` can be asked before a model loads."""

from collections.abc import Mapping
from typing import Any

import torch

from mindsd_kit.config import Config
from mindsd_kit.errors import ArgumentError, ConfigError
from mindsd_kit.models import Family
from mindsd_kit.parallel import groups
from mindsd_kit.parallel.plans import PLANS

_SAMPLES = 251
_ROUNDING = 0.1  # Encoders may round differently on two devices. Two seeds differ by 1.4.


def ranks_per_job(config: Config) -> int:
    return config.ulysses * (2 if config.guidance_parallel else 1)


def check_processes(degree: int, guidance_parallel: bool = False) -> None:
    if (size := groups.world_size()) % (needed := degree * (2 if guidance_parallel else 1)):
        keys = [f"ulysses: {degree}"] * (degree > 1) + ["guidance_parallel"] * guidance_parallel
        raise ConfigError(
            f"{' with '.join(keys)} needs {needed} processes or a multiple, and there are {size}; "
            f"change the config, or start with `torchrun --nproc-per-node {needed}`"
        )


def unsplittable(class_name: str) -> ConfigError:
    return ConfigError(f"ulysses: {class_name} cannot be split; write 1. These can: {', '.join(PLANS)}")


def check_splittable(class_name: str, family: Family, heads: int, degree: int) -> None:
    if class_name not in PLANS and not family.parallel:
        raise unsplittable(class_name)
    check_heads(heads, degree)


def check_heads(heads: int, degree: int) -> None:
    if heads % degree:
        divisors = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
        raise ConfigError(f"ulysses: {degree} does not divide the model's {heads} heads; choose from {divisors}")


def check_inputs(key: str, ranks: groups.RankGroups, inputs: Mapping[str, torch.Tensor]) -> None:
    """Raises on all ranks alike. Another seed would give a patchwork, and another size a collective that never ends."""
    seen: list[dict[str, Any]] = [{name: (x.shape, _sample(x)) for name, x in inputs.items()}]
    for group in filter(None, ranks):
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
