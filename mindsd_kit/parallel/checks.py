"""What is refused before ranks share a generation. All but `check_inputs` can be asked before a model loads."""

import math
from collections.abc import Mapping

import torch

from mindsd_kit.config import Config
from mindsd_kit.errors import ArgumentError, ConfigError
from mindsd_kit.models import Family
from mindsd_kit.parallel import groups
from mindsd_kit.parallel.plans import PLANS

_SAMPLES = 251
_ROUNDING = 0.1  # Encoders may round differently on two devices. Two seeds differ by 1.4.


def ranks_per_job(config: Config) -> int:
    return math.prod(groups.job_shape(config))


def check_processes(config: Config) -> None:
    size, needed = groups.world_size(), ranks_per_job(config)
    if config.shard_weights and needed == 1:
        raise ConfigError(
            "shard_weights needs 2 or more processes, and there is 1; "
            "write false, or start with `torchrun --nproc-per-node 2`"
        )
    if size % needed:
        keys = [f"ulysses: {config.ulysses}"] * (config.ulysses > 1) + ["guidance_parallel"] * config.guidance_parallel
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
    first, *others = ranks.gather_objects({name: (x.shape, _sample(x)) for name, x in inputs.items()})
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
