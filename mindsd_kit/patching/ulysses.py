"""What can be checked about several ranks before a model loads, and what a user's own `enable_parallelism` needs."""

from typing import Any

import torch

from mindsd_kit.config import Config
from mindsd_kit.errors import ConfigError
from mindsd_kit.models import Family
from mindsd_kit.parallel.groups import world_size
from mindsd_kit.parallel.plans import PLANS
from mindsd_kit.patching import upstream

__all__ = ["world_size"]


def ranks_per_job(config: Config) -> int:
    return config.ulysses * (2 if config.guidance_parallel else 1)


def check_processes(degree: int, guidance_parallel: bool = False) -> None:
    if world_size() % (needed := degree * (2 if guidance_parallel else 1)):
        keys = [f"ulysses: {degree}"] * (degree > 1) + ["guidance_parallel"] * guidance_parallel
        raise ConfigError(
            f"{' with '.join(keys)} needs {needed} processes or a multiple, and there are {world_size()}; "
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


def check_processors(model: Any) -> None:
    """A processor that was set after diffusers' split would attend only its own rank's tokens."""
    for name in upstream.unsplit_processors(model):
        raise ConfigError(f"{name} was replaced after the model was split over ranks; load adapters first, then split")


def arrival_order(text: int, pictures: int, degree: int, device: torch.device) -> torch.Tensor:
    """`[1, 1, S]`: the token at each position, when each rank has sent its share of the text, then of the picture."""
    tokens = torch.arange(text + pictures, device=device)
    shares = zip(tokens[:text].tensor_split(degree), tokens[text:].tensor_split(degree), strict=True)
    return torch.cat([part for share in shares for part in share])[None, None]
