"""Chooses where each part of a pipeline lies, from sizes alone."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mindsd_kit.loading.memory.hardware import GB, Hardware
from mindsd_kit.loading.memory.weights import REST

STAGES = ("encode", "denoise", "decode")
_FRAGMENTATION = 1.15  # A device's allocator cannot use all the gaps between activations.
_IN_TRANSIT = 2  # streamed blocks: the one that runs, and the next


class Need(NamedTuple):
    """What a component takes."""

    stage: str
    parts: Mapping[str, int]  # the bytes of each block by its name, and of REST
    activations: int = 0
    pinned: Mapping[str, int] = {}  # what its blocks would take in pinned memory, if they gain by it
    is_fixed: bool = False  # It cannot leave the device.
    shards: int = 1  # Its parts are one rank's share of this many.

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def bytes_of(self, parts: Iterable[str]) -> int:
        return sum(self.parts[part] for part in parts)


@dataclass(frozen=True)
class Place:
    """Where a component lies. Its parts that are not streamed are on the device for the whole of its turn."""

    stays: bool = True  # on the device, with no copy on the host
    streamed: frozenset[str] = frozenset()
    evicts: frozenset[str] = frozenset()  # the components that must leave the device before its turn
    on_disk: frozenset[str] = frozenset()
    pinned: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    needs: Mapping[str, Need]
    places: Mapping[str, Place]
    peaks: Mapping[str, int]  # on the device, during each component's turn
    host_bytes: int
    tiles: bool = False  # whether the VAE decodes in tiles
    notes: tuple[str, ...] = ()

    @property
    def device_bytes(self) -> int:
        return max(self.peaks.values(), default=0)

    @property
    def disk_bytes(self) -> int:
        return sum(self.needs[name].bytes_of(place.on_disk) for name, place in self.places.items())

    @property
    def fits(self) -> bool:
        return self.device_bytes <= self.hardware.memory and self.host_bytes <= self.hardware.host_memory

    @property
    def is_resident(self) -> bool:
        return all(place.stays for place in self.places.values())

    def is_too_large(self, name: str) -> bool:
        """Whether a component would have to be streamed even with the device to itself."""
        need = self.needs[name]
        return _reserve(self.hardware) + need.total + need.activations > self.hardware.memory

    def stage_peaks(self) -> dict[str, int]:
        peaks = {stage: [self.peaks[n] for n, need in self.needs.items() if need.stage == stage] for stage in STAGES}
        return {stage: max(found) for stage, found in peaks.items() if found}

    def to_dict(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "device": self.hardware.device.type,
            "memory": self.hardware.memory,
            "host_memory": self.hardware.host_memory,
            "device_bytes": self.device_bytes,
            "host_bytes": self.host_bytes,
            "disk_bytes": self.disk_bytes,
            "components": {name: self._component(name) for name in self.needs},
            "stages": self.stage_peaks(),
            "vae_tiling": self.tiles,
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        """What is not simply on the device."""
        changes = [f"{name} {self.describe(name)}" for name, place in self.places.items() if not place.stays]
        return "; ".join(changes + ["the VAE in tiles"] * self.tiles) or "everything resident"

    def describe(self, name: str) -> str:
        place, blocks = self.places[name], len(self.needs[name].parts) - 1
        if place.stays:
            return "resident" + f" (1 of {self.needs[name].shards} shards)" * (self.needs[name].shards > 1)
        how = f"streamed ({len(place.streamed)} of {blocks} blocks)" if place.streamed else "in turn"
        return how + (
            "" if not place.on_disk else " from disk" if len(place.on_disk) > blocks else ", partly from disk"
        )

    def _component(self, name: str) -> dict[str, Any]:
        need, place = self.needs[name], self.places[name]
        on_disk = need.bytes_of(place.on_disk)
        return {
            "placement": "resident" if place.stays else "streamed" if place.streamed else "in turn",
            "bytes": need.total,
            "shards": need.shards,
            "blocks": len(need.parts) - 1,
            "streamed_blocks": len(place.streamed),
            "device_bytes": _on_device(need, place.streamed),
            "host_bytes": 0 if place.stays else need.total - on_disk,
            "pinned_bytes": sum(need.pinned[part] for part in place.pinned),
            "disk_bytes": on_disk,
            "activation_bytes": need.activations,
        }


def choose(needs: Mapping[str, Need], hardware: Hardware, output_bytes: int = 0) -> Plan:
    """The plan that streams the least of the denoisers and then moves the least, or else the nearest to fitting."""
    fixed = [name for name, need in needs.items() if need.is_fixed]
    free = [name for name in needs if name not in fixed]
    choices = (chosen for count in range(len(free), -1, -1) for chosen in itertools.combinations(free, count))
    plan = min((_with_staying({*fixed, *chosen}, needs, hardware) for chosen in choices), key=_cost)
    return _on_cpu(plan) if hardware.is_cpu else _on_host(plan, output_bytes)


def _reserve(hardware: Hardware) -> int:
    """For the device's context and kernels, or on a CPU for Python and its libraries."""
    return min(GB, hardware.memory // (2 if hardware.is_cpu else 10))


def room_for_activations(plan: Plan, name: str) -> int:
    """What the plan leaves free for them during this component's turn."""
    spare = (plan.hardware.memory - plan.peaks[name]) / _margin(plan.hardware)
    return max(plan.needs[name].activations + math.floor(spare) - 1, 1)


def _margin(hardware: Hardware) -> float:
    return 1 if hardware.is_cpu else _FRAGMENTATION


def _with_staying(staying: set[str], needs: Mapping[str, Need], hardware: Hardware) -> Plan:
    always = _reserve(hardware) + sum(needs[name].total for name in staying)
    peaks = {name: always + int(_margin(hardware) * need.activations) for name, need in needs.items()}
    streamed = {name: _streamed(needs[name], hardware.memory - peaks[name]) for name in needs if name not in staying}
    brought = {name: needs[name].total - needs[name].bytes_of(parts) for name, parts in streamed.items()}
    places = {}
    for name, need in needs.items():
        peaks[name] += _on_device(need, streamed[name]) if name in streamed else 0
        evicted = set()
        for other in sorted(brought.keys() - {name}, key=lambda other: (-brought[other], other)):
            if peaks[name] + brought[other] <= hardware.memory:
                peaks[name] += brought[other]
            else:
                evicted.add(other)
        places[name] = Place(name in staying, streamed.get(name, frozenset()), frozenset(evicted))
    return Plan(hardware, needs, places, peaks, 0)


def _streamed(need: Need, room: int) -> frozenset[str]:
    """The fewest blocks that leave the rest within `room`."""
    blocks = _spread(need)
    if need.total <= room or len(blocks) <= _IN_TRANSIT:
        return frozenset()
    room -= need.parts[REST] + _IN_TRANSIT * max(need.parts[block] for block in blocks)
    resident = sum(size <= room for size in itertools.accumulate(need.parts[block] for block in blocks))
    return frozenset(blocks[resident:])


def _spread(need: Need) -> list[str]:
    """The blocks in an order of which any start is spread evenly, so that the others are copied while these run."""
    blocks = [part for part in need.parts if part != REST]
    return [block for _, block in sorted((index * 0.618034 % 1, block) for index, block in enumerate(blocks))]


def _on_device(need: Need, streamed: frozenset[str]) -> int:
    return need.total - need.bytes_of(streamed) + _IN_TRANSIT * max((need.parts[part] for part in streamed), default=0)


def _cost(plan: Plan) -> tuple[int, ...]:
    over = sum(max(peak - plan.hardware.memory, 0) for peak in plan.peaks.values())
    leaving = {name: plan.needs[name] for name, place in plan.places.items() if not place.stays}
    each_pass = sum(need.bytes_of(plan.places[n].streamed) for n, need in leaving.items() if need.stage == "denoise")
    return over, each_pass, sum(need.total for need in leaving.values())


def _on_cpu(plan: Plan) -> Plan:
    """The device is the host, so what leaves it lies on disk."""
    places = {
        name: place if place.stays else replace(place, on_disk=frozenset(plan.needs[name].parts))
        for name, place in plan.places.items()
    }
    return replace(plan, places=places, host_bytes=plan.device_bytes)


def _on_host(plan: Plan, output_bytes: int) -> Plan:
    """What the host cannot hold goes to disk, starting with what is read least often. Spare room is pinned."""
    needs, places, limit = plan.needs, plan.places, plan.hardware.host_memory
    parts = [
        (name, part, need.parts[part])
        for name, need in needs.items()
        for part in (*_spread(need), REST)
        if not places[name].stays
    ]
    parts.sort(key=lambda each: (needs[each[0]].stage == "denoise", each[1] in places[each[0]].streamed))
    # Blocks are pinned on their way, and the pinned allocator rounds each tensor up to as much as twice its size.
    staging = 2 * _IN_TRANSIT * max((size for name, part, size in parts if part in places[name].streamed), default=0)
    held = min(3 * GB, limit // 4) + output_bytes + staging + sum(size for *_, size in parts)
    held += sum(need.total * need.shards for need in needs.values() if need.shards > 1)  # as each rank loads them
    on_disk: dict[str, set[str]] = {name: set() for name in needs}
    pinned: dict[str, set[str]] = {name: set() for name in needs}
    for name, part, size in parts:
        if held > limit:
            on_disk[name].add(part)
            held -= size
    pinnable = limit // 2
    for name, part, size in parts:
        rounded = needs[name].pinned.get(part, 0)
        if part in places[name].streamed - on_disk[name] and 0 < rounded <= min(pinnable, limit - held + size):
            pinned[name].add(part)
            held, pinnable = held + rounded - size, pinnable - rounded
    places = {n: replace(places[n], on_disk=frozenset(on_disk[n]), pinned=frozenset(pinned[n])) for n in needs}
    return replace(plan, places=places, host_bytes=held)
