"""The ranks that share a generation. Every collective of a patch goes through here, so that they can fail together."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mindsd_kit.config import Config
from mindsd_kit.errors import ArgumentError, MindsdError, OutOfMemoryError


def world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1"))


def start_processes(init_method: str | None = None) -> None:
    """Join the other processes, unless that is done: on gloo, with NCCL or HCCL beside it."""
    if not dist.is_initialized():
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        known = dist.Backend.default_device_backend_map
        kinds = ["cpu", *([accelerator.type] if accelerator and known.get(accelerator.type, "gloo") != "gloo" else [])]
        dist.init_process_group(",".join(f"{kind}:{known[kind]}" for kind in kinds), init_method)


class Group:
    """Some ranks. Messages go over a CPU process group of their own, so that they never wait for a device.

    A collective allocates first and calls `ready` last, so that no rank can fail once another has entered it.
    """

    def __init__(self, tensors: Any, messages: Any, ready: Callable[[], None] = lambda: None) -> None:
        self._tensors, self._messages, self._ready = tensors, messages, ready
        self.rank, self.size = tensors.rank(), tensors.size()

    def __deepcopy__(self, memo: object) -> "Group":
        return self

    def shares(self, length: int) -> list[int]:
        """As `tensor_split` divides it."""
        return [length // self.size + (rank < length % self.size) for rank in range(self.size)]

    def all_to_all(self, out: torch.Tensor, x: torch.Tensor, coming: Sequence[int], going: Sequence[int]) -> None:
        self._ready()
        dist.all_to_all_single(out, x, list(coming), list(going), group=self._tensors)

    def add_up(self, x: torch.Tensor) -> torch.Tensor:
        total = x.clone()
        self._ready()
        dist.all_reduce(total, group=self._tensors)
        return total

    def gather(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Each rank's tensor, all of one shape."""
        x = x.detach().contiguous()
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self._ready()
        dist.all_gather(parts, x, group=self._tensors)
        return parts

    def gather_objects(self, value: object) -> list[Any]:
        values = [None] * self.size
        self._ready()
        dist.all_gather_object(values, value, group=self._messages)
        return values

    def any(self, flag: bool) -> bool:
        count = torch.tensor([int(flag)], device="cpu")
        dist.all_reduce(count, group=self._messages)
        return bool(count)


class RankGroups(NamedTuple):
    """The ranks that share a generation with this one."""

    sequence: Group | None = None  # those that split the tokens of its passes
    guidance: Group | None = None  # this rank and its peer in the other CFG branch

    def gather_objects(self, value: object) -> list[Any]:
        """The value of each of them."""
        values = [value]
        for group in filter(None, self):
            values = [each for part in group.gather_objects(values) for each in part]
        return values


class Peers:
    """Neighbouring ranks: `degree` of them for each of the CFG branches that run side by side."""

    def __init__(self, degree: int, branches: int) -> None:
        self._is_guarded = self._has_failed = False
        self._size, self._job_meshes = branches * degree, dict[str, DeviceMesh]()
        shape, names = (world_size() // (branches * degree), branches, degree), ("job", "guidance", "sequence")
        # A mesh on the CPU selects no device, and its groups have the default group's back ends.
        self._mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        self._host_mesh = init_device_mesh(
            "cpu", shape, mesh_dim_names=names, backend_override=dict.fromkeys(names, "gloo")
        )
        self.sequence = self._group("sequence") if degree > 1 else None
        self.guidance = self._group("guidance") if branches > 1 else None

    def mesh(self, device_type: str) -> DeviceMesh:
        """All of them, along one axis."""
        if device_type not in self._job_meshes:
            shape = (world_size() // self._size, self._size)
            self._job_meshes[device_type] = init_device_mesh(device_type, shape, mesh_dim_names=("job", "rank"))["rank"]
        return self._job_meshes[device_type]

    def ready(self) -> None:
        """Call before a collective of all of them that does not go through a `Group`."""
        self._ready(across_branches=True)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """A MindsdError on one rank is raised on all, which would otherwise wait for it in their next collective."""
        problem = None
        self._is_guarded, self._has_failed = True, False
        try:
            yield
            self.ready()
            return
        except MindsdError as error:
            if not self._has_failed:
                problem = (OutOfMemoryError if isinstance(error, OutOfMemoryError) else ArgumentError)(str(error))
                self._vote(True, across_branches=True)
        finally:
            self._is_guarded = False
        raise next(filter(None, RankGroups(self.sequence, self.guidance).gather_objects(problem)))

    def _group(self, axis: str) -> Group:
        ready = functools.partial(self._ready, across_branches=axis == "guidance")
        return Group(self._mesh.get_group(axis), self._host_mesh.get_group(axis), ready)

    def _ready(self, across_branches: bool) -> None:
        if self._is_guarded and self._vote(False, across_branches):
            self._has_failed = True
            raise MindsdError("another rank has failed")

    def _vote(self, failed: bool, across_branches: bool) -> bool:
        """The branches need not be in step: a failed one waits until the other next turns to it."""
        failed = self.sequence.any(failed) if self.sequence else failed
        return self.guidance.any(failed) if self.guidance and (failed or across_branches) else failed


def job_shape(config: Config) -> tuple[int, int]:
    """The ranks for each CFG branch, and the number of branches that run side by side."""
    if config.shard_weights and config.ulysses == 1 and not config.guidance_parallel:
        return world_size(), 1
    return config.ulysses, 2 if config.guidance_parallel else 1


def peers_of(config: Config) -> Peers:
    """All ranks must ask together the first time. The groups last as long as the process group does."""
    start_processes()
    return _peers(dist.group.WORLD, *job_shape(config))


@functools.lru_cache(maxsize=8)
def _peers(world: object, degree: int, branches: int) -> Peers:
    return Peers(degree, branches)
