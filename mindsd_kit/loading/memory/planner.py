"""Works out what a pipeline's models need for a workload, and so their plan."""

import bisect
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from mindsd_kit.attributes import overridden
from mindsd_kit.config import Config, load_config
from mindsd_kit.loading.memory import activations, weights
from mindsd_kit.loading.memory.activations import PeakEstimate
from mindsd_kit.loading.memory.hardware import Hardware, format_bytes
from mindsd_kit.loading.memory.plan import Need, Plan, choose, room_for_activations
from mindsd_kit.loading.memory.workload import Workload
from mindsd_kit.models import is_denoiser
from mindsd_kit.parallel.checks import ranks_per_job
from mindsd_kit.parallel.sharding import shard_count

# With fewer tokens, a block computes too briefly to hide the pinning of the next, so that is done once, beforehand.
_TOKENS_THAT_HIDE_PINNING = 16_000
_NEGLIGIBLE = 20  # Weights of less than a twentieth of the memory are not worth counting activations for.
_ENCODER_SHARE = 16  # A text encoder's activations stay under a sixteenth of its weights.
_STEP_DOWN = 1.5

Sizes = Mapping[str, Mapping[str, list[int]]]  # by component and part, the bytes of each tensor


def stage_of(name: str, model: torch.nn.Module) -> str:
    if is_denoiser(name, model):
        return "denoise"
    return "decode" if name.endswith(("vae", "vocoder")) else "encode"


class Planner:
    """Its models may be on meta tensors.

    Args:
        tiling: whether the VAE decodes in tiles. None leaves that to the plan.
        index: the pipeline's own config.
    """

    def __init__(
        self,
        models: Mapping[str, Any],
        hardware: Hardware,
        config: Config,
        tiling: bool | None,
        index: Mapping[str, Any] | None = None,
    ) -> None:
        self.models, self.hardware, self.config = models, hardware, config
        self.fixed: Collection[str] = ()  # the components that cannot leave the device
        self.tiling = tiling if hasattr(models.get("vae"), "use_tiling") else False
        self.unloaded_bytes: Mapping[str, int] = {}  # what the blocks of meta models will gain, or lose, by loading
        self.unloaded_loras: Collection[str] = ()  # the models that will get some
        self._per_token_timesteps = bool((index or {}).get("expand_timesteps"))
        self._estimate = functools.lru_cache(256)(self._count)
        self._floors: dict[Workload, dict[tuple[str, bool], int]] = {}  # by component, and by whether it is tiled

    def adopt(self, loaded: Mapping[str, Any], fixed: Collection[str]) -> None:
        """The loaded models replace those on meta tensors. What has been counted still holds."""
        self.models, self.fixed, self.unloaded_bytes, self.unloaded_loras = loaded, fixed, {}, ()

    def plan(self, workload: Workload) -> Plan:
        sizes = self._sizes()
        total = sum(sum(each) for parts in sizes.values() for each in parts.values())
        if total * _NEGLIGIBLE < self.hardware.memory and not (self.hardware.is_stated or workload in self._floors):
            needs = {name: self._need(name, parts)._replace(is_fixed=True) for name, parts in sizes.items()}
            return replace(choose(needs, self.hardware), tiles=bool(self.tiling))
        return self._counted_plan(workload, sizes)

    def full_plan(self, workload: Workload) -> Plan:
        """With the activations counted, however small the weights are."""
        return self._counted_plan(workload, self._sizes())

    def step_down(self, workload: Workload, failed: Collection[str]) -> None:
        """These components ran out of memory. From now on they get half as much room again as they had."""
        plan = self.full_plan(workload)
        floors = self._floors.setdefault(workload, {})
        for name in failed:
            had = max(room_for_activations(plan, name), plan.needs[name].activations)
            floors[name, plan.tiles and name == "vae"] = int(_STEP_DOWN * had)

    def has_stepped_down(self, workload: Workload) -> bool:
        return workload in self._floors

    def least_change(self, workload: Workload) -> str:
        """For a workload that does not fit: each single change that would make it."""
        sizes, hardware = self._sizes(), self.hardware
        needs, may_tile = self._needs(sizes, workload), self.tiling is not False

        def fits(each: Workload = workload, tiles: bool = may_tile, **limits: Any) -> bool:
            plan = self._choose(needs, each, tiles, hardware._replace(**limits))
            return plan.fits if "host_memory" in limits else plan.device_bytes <= plan.hardware.memory

        def least(limit: str) -> str:
            """To a hundredth. The reserves grow with the limit, so the failed plan's own peak may be too little."""
            amounts = [int(getattr(hardware, limit) * 1.01**power) + 1 for power in range(3000)]
            index = bisect.bisect(amounts[:-1], False, key=lambda amount: fits(workload, may_tile, **{limit: amount}))
            return format_bytes(amounts[index])

        changes = ["leave out shard_weights, so that blocks are streamed"] * self._fits_only_unsharded(workload)
        if fits():
            return ", or ".join([*changes, f"give it {least('host_memory')} of host memory"])
        changes += ["add --vae-tiling"] * (hasattr(self.models.get("vae"), "use_tiling") and fits(tiles=True))
        step = activations.strides_of(self.models.get("vae"))[0]
        shorter = [workload._replace(frames=frames) for frames in range(1 + step, workload.frames, step)]
        if found := _last_that(fits, shorter):
            changes.append(f"ask for --frames {found.frames}")
        sides = [[side * share // 16 // 32 * 32 for side in workload[:2]] for share in range(2, 16)]
        smaller = [workload._replace(height=height, width=width) for height, width in sides if height and width]
        if found := _last_that(fits, smaller):
            changes.append(f"ask for --width {found.width} --height {found.height}")
        return ", or ".join([*changes, f"give it {least('memory')} of memory"])

    def _fits_only_unsharded(self, workload: Workload) -> bool:
        if not self.config.shard_weights or any(shard_count(model) > 1 for model in self.models.values()):
            return False
        with overridden(self, "config", load_config(self.config, shard_weights=False)):
            return self.full_plan(workload).fits

    def _counted_plan(self, workload: Workload, sizes: Sizes) -> Plan:
        needs = self._needs(sizes, workload)
        plan = self._choose(needs, workload, bool(self.tiling), self.hardware)
        if self.tiling is None and plan.peaks["vae"] > self.hardware.memory:
            # `decode: fast` makes its tiles as large as the room allows, so it gets all that can be freed.
            room = room_for_activations(plan, "vae") if self.config.decode == "fast" else 0
            tiled = self._choose(needs, workload, True, self.hardware, room)
            return tiled if tiled.peaks["vae"] < plan.peaks["vae"] else plan
        return plan

    def _needs(self, sizes: Sizes, workload: Workload) -> dict[str, Need]:
        """Without the activations that depend on the workload."""
        needs = {name: self._need(name, parts) for name, parts in sizes.items()}
        denoisers = [name for name, need in needs.items() if need.stage == "denoise"]
        # Moving one that is smaller than a block would gain no block.
        block = max((size for name in denoisers for part, size in needs[name].parts.items() if part), default=0)
        needs |= {name: need._replace(is_fixed=True) for name, need in needs.items() if need.total < block}
        for name in denoisers:
            tokens = activations.token_count(self.models[name], self._latents(name, workload)) // self.config.ulysses
            if tokens < _TOKENS_THAT_HIDE_PINNING and workload not in self._floors:
                pinned = {part: sum(map(_pinned_size, each)) for part, each in sizes[name].items()}
                needs[name] = needs[name]._replace(pinned=pinned)
        return needs

    def _choose(
        self, needs: Mapping[str, Need], workload: Workload, tiles: bool, hardware: Hardware, for_tiles: int = 0
    ) -> Plan:
        counted, notes = {}, []
        for name, need in needs.items():
            model, is_tiled = self.models[name], tiles and name == "vae"
            estimate, beside = PeakEstimate(need.total // _ENCODER_SHARE), 0
            if name == "vae":
                decoded, beside = activations.tile_of(model, workload) if is_tiled else (workload, 0)
                estimate = self._estimate(name, decoded, False)
            elif need.stage == "denoise":
                has_lora = name in self.unloaded_loras or bool(getattr(model, "peft_config", None))
                estimate = self._estimate(name, workload, has_lora)
            if not estimate.is_counted:
                notes.append(f"The activations of {name} are a rule of thumb.")
            floor = self._floors.get(workload, {}).get((name, is_tiled), 0)
            counted[name] = need._replace(
                activations=max(need.activations + estimate.bytes + beside, floor, for_tiles * is_tiled)
            )
        output_bytes = 2 * 3 * 4 * workload.pixels  # A pipeline returns float32, through one more copy.
        return replace(choose(counted, hardware, output_bytes), tiles=tiles, notes=tuple(notes))

    def _count(self, name: str, workload: Workload, has_lora: bool) -> PeakEstimate:
        model, config = self.models[name], self.config
        if name == "vae":
            return activations.decode_peak(model, workload)
        latents = self._latents(name, workload)
        # A CPU's kernel packs a few heads at a time, and orders the tokens anew in each call.
        methods = {config.method, *(rule.method for rule in config.rules)} - {None, "dense"}
        is_sparse = bool(methods) and not self.hardware.is_cpu
        peak = activations.pass_peak(model, latents, is_sparse, config.ulysses, has_lora)
        return peak._replace(bytes=peak.bytes + activations.kept_between_passes(model, latents, config, is_sparse))

    def _latents(self, name: str, workload: Workload) -> Any:
        latents = activations.latents_for(workload, self.models.get("vae"), activations.dtype_of(self.models[name]))
        return latents._replace(per_token_timesteps=self._per_token_timesteps)

    def _sizes(self) -> Sizes:
        parts = {name: weights.parts_of(model) for name, model in self.models.items()}
        return {name: {part: weights.sizes_of(tensors) for part, tensors in parts[name].items()} for name in parts}

    def _need(self, name: str, sizes: Mapping[str, list[int]]) -> Need:
        parts = {part: sum(each) for part, each in sizes.items()}
        growing = [part for part in parts if part != weights.REST] or [weights.REST]
        share = self.unloaded_bytes.get(name, 0) / max(sum(parts[part] for part in growing), 1)
        parts |= {part: max(round(parts[part] * (1 + share)), 0) for part in growing}
        # A ControlNet runs in every step, and bitsandbytes' weights have state beside their data.
        is_fixed = name in self.fixed or "controlnet" in name or bool(weights.foreign_quantization(self.models[name]))
        need = Need(stage_of(name, self.models[name]), parts, is_fixed=is_fixed or bool(self.config.shard_weights))
        if not (self.config.shard_weights and (need.stage == "denoise" or name.startswith("text_encoder"))):
            return need
        # FSDP2 gathers the rest and two blocks at a time, each into a buffer and from there into the weights.
        whole = {part: size * shard_count(self.models[name]) for part, size in parts.items()}
        gathered = 2 * (whole[weights.REST] + 2 * max((whole[part] for part in growing), default=0))
        shards = ranks_per_job(self.config)
        return need._replace(parts={weights.REST: sum(whole.values()) // shards}, activations=gathered, shards=shards)


def _pinned_size(size: int) -> int:
    """torch's pinned allocator rounds each allocation up to a power of two."""
    return 1 << (size - 1).bit_length()


def _last_that(fits: Callable[[Workload], bool], growing: list[Workload]) -> Workload | None:
    count = bisect.bisect(growing, False, key=lambda workload: not fits(workload))
    return growing[count - 1] if count else None
