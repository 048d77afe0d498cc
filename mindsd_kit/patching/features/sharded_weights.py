"""The `shard_weights` key: each rank keeps only a share of the denoisers' and text encoders' weights."""

from collections.abc import Callable
from typing import Any

import torch

from mindsd_kit.cache.tensors import map_tensors
from mindsd_kit.config import Config
from mindsd_kit.errors import ConfigError
from mindsd_kit.models import is_denoiser
from mindsd_kit.parallel import checks, groups, sharding
from mindsd_kit.patching import upstream
from mindsd_kit.patching.companions import check_companions
from mindsd_kit.patching.context import Pass, State
from mindsd_kit.patching.patched_model import Feature, PatchedModel

_KEY = "shard_weights"
OLDEST_TORCH_FOR_INT8 = "2.13"  # The FSDP2 of torch 2.9 fails on integer weights, and those between are untested.


def sharded_components(pipeline: object) -> dict[str, torch.nn.Module]:
    """Those that the key applies to."""
    parts = {name: upstream.uncompiled(part) for name, part in getattr(pipeline, "components", {}).items()}
    return {
        name: part
        for name, part in parts.items()
        if isinstance(part, torch.nn.Module) and (name.startswith("text_encoder") or is_denoiser(name, part))
    }


def shard_pipeline(pipeline: object, config: Config, device: torch.device) -> None:
    """What `patch` would do, for a caller that knows the device."""
    for name, part in sharded_components(pipeline).items():
        _check(name, part)
    for part in sharded_components(pipeline).values():
        _shard(part, config, device)


def check_shard_count(name: str, model: object, config: Config) -> None:
    """Sharding outlasts its patch, and from then on the same ranks have to run each pass together."""
    count = sharding.shard_count(model)
    if count > 1 and (not config.shard_weights or count != checks.ranks_per_job(config)):
        raise ConfigError(
            f"{_KEY}: {name} is already sharded over {count} ranks, which cannot be undone; "
            f"keep `shard_weights: true` and {count} ranks for each generation, or load the model again"
        )


def can_shard_8_bits() -> bool:
    """FP8 weights are stored as integers too."""
    return torch.__version__ >= OLDEST_TORCH_FOR_INT8


def check_8_bits(name: str) -> None:
    if not can_shard_8_bits():
        raise ConfigError(
            f"{_KEY}: the 8-bit weights of {name} need torch {OLDEST_TORCH_FOR_INT8} or newer, "
            f"not {torch.__version__}; upgrade torch, or leave out the quantisation"
        )


def _check(name: str, model: torch.nn.Module) -> None:
    if sharding.shard_count(model) > 1:
        return
    if upstream.is_offloaded(model):
        raise ConfigError(f"{_KEY}: {name} is offloaded; use either offloading or this key")
    if any(type(weight) is not torch.nn.Parameter for weight in model.parameters()):
        raise ConfigError(
            f"{_KEY}: another library has quantised or sharded {name}, as with a GGUF file; "
            "load plain weights, which mindsd_kit.quantize can make smaller, or write false"
        )
    if not all(weight.is_floating_point() for weight in model.parameters()):
        check_8_bits(name)


def _shard(model: torch.nn.Module, config: Config, device: torch.device) -> None:
    # A model without weights is patched only to check the config.
    if sharding.shard_count(model) == 1 and not all(weight.is_meta for weight in model.parameters()):
        peers = groups.peers_of(config)
        sharding.shard(model, peers.mesh(device.type), peers.ready)


class _Checked(State):
    is_done = False


class ShardedWeights(Feature):
    @classmethod
    def wanted(cls, config: Config) -> bool:
        return bool(config.shard_weights)

    def check(self, target: object, model: Any, present: PatchedModel | None) -> None:
        cache = self.config.cache
        if cache is not None and cache.method == "first_block" and self.config.guidance_parallel:
            raise ConfigError(
                f"{_KEY}: all ranks must run the same blocks, but with guidance_parallel the first_block cache "
                "decides for each branch alone; use method: replay"
            )
        for name, part in {**sharded_components(target), self.patched.name: model}.items():
            _check(name, part)
        check_companions(_KEY, target, model)
        checks.check_processes(self.config)

    def prepare(self, target: object, model: Any) -> None:
        device = next(model.parameters()).device
        if device.type == "cpu" and sharding.shard_count(model) == 1:  # It is on its way to any accelerator.
            device = torch.accelerator.current_accelerator(check_available=True) or device
        encoders = [part for name, part in sharded_components(target).items() if name.startswith("text_encoder")]
        for part in (model, *encoders):
            _shard(part, self.config, device)

    def install(self, model: Any) -> None:
        if self.config.ulysses == 1 and not self.config.guidance_parallel:
            self.patched.replicas = groups.peers_of(self.config).sequence

    def around(self, current: Pass, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Without the other keys, all ranks run whole passes. They go on with one result, so that they decide alike."""
        if (replicas := self.patched.replicas) is None:
            return call(*args, **kwargs)
        if not (checked := current.generation.state(_Checked, self)).is_done:
            check_companions(_KEY, current.pipeline, current.model)
            checks.check_inputs(_KEY, groups.RankGroups(replicas), current.inputs)
            checked.is_done = True
        return map_tensors(lambda x: replicas.gather(x)[0], call(*args, **kwargs))
