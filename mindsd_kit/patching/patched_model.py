"""A patch on one denoiser, and the base class of the features that it holds."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from mindsd_kit.config import Config
from mindsd_kit.models import Family, find_modules
from mindsd_kit.parallel.exchange import Exchange
from mindsd_kit.parallel.groups import Group
from mindsd_kit.patching import context, upstream
from mindsd_kit.patching.context import Generation, Pass
from mindsd_kit.patching.steps import Timestep
from mindsd_kit.patching.tracker import Tracker
from mindsd_kit.sparse.engine import Engine
from mindsd_kit.sparse.report import Report
from mindsd_kit.sparse.schedule import Layer
from mindsd_kit.sparse.warmup import Shape


@torch.inference_mode(False)
def tag(number: int) -> torch.Tensor:
    """A number that torch.compile takes as an input. It would specialise on a Python int, and recompile."""
    return torch.tensor(number, device="cpu")


def patched_model_of(model: object) -> "PatchedModel | None":
    return getattr(model, "__dict__", {}).get("_mindsd_patched")


class PatchedModel:
    """It holds no reference to the model, so a dropped pipeline is freed at once."""

    _by_number: ClassVar["weakref.WeakValueDictionary[int, PatchedModel]"] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, name: str, model: torch.nn.Module, family: Family, patch: Tracker) -> None:
        self.name, self.family, self.patch, self.config = name, family, patch, patch.config
        self.features: list[Feature] = []
        self.exchange: Exchange | None = None  # with `ulysses`
        self.replicas: Group | None = None  # with `shard_weights` alone: the ranks that all run the same passes
        self.forward_parameters = tuple(inspect.signature(type(model).forward).parameters)[1:]
        self.model_config = getattr(model, "config", None)
        self.layer_count = len(find_modules(model, family.self_attention))
        self.is_vision = False  # A vision encoder gets other operators, and has no passes to follow.
        self._awaiting_backward: Pass | None = None
        self._take_number()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_awaiting_backward": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_number()  # Compiled code finds a deep copy by a number of its own.

    def _take_number(self) -> None:
        number = next(self._numbers)
        self.tag = tag(number)
        self._by_number[number] = self

    @classmethod
    def tagged(cls, model_tag: torch.Tensor) -> "PatchedModel":
        return cls._by_number[int(model_tag)]

    def has(self, kind: "type[Feature]") -> bool:
        return any(isinstance(feature, kind) for feature in self.features)

    def layer(self, number: int) -> Layer:
        return Layer(self.name, number, self.layer_count)

    @property
    def is_entered(self) -> bool:
        """Whether this thread is inside the model's own, uncompiled `__call__`."""
        return (current := context.get().current) is not None and current.owner is self

    @property
    def current(self) -> Pass | None:
        """This thread's pass. Gradient checkpointing repeats blocks after their pass, and on another thread."""
        current = context.get().current if self.is_entered else self.patch.generation.traced_pass
        return current if current is not None and current.owner is self else self._awaiting_backward

    @property
    def engine(self) -> Engine:
        return (current.generation if (current := self.current) else self.patch.generation).engine

    def agree(self, statistic: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks that share this pass, so that all of them decide alike."""
        ranks = self.replicas or (current.ranks if (current := self.current) else None)
        return statistic if ranks is None else ranks.add_up(statistic)

    def begin_pass(
        self, inputs: Mapping[str, torch.Tensor], sides: Sequence[int], positions: torch.Tensor | None, model: Any
    ) -> Pass:
        """Make the record, from forward's tensors, and from the sides of the grids or a tensor of positions."""
        family, running = self.family, context.get()
        timestep = Timestep.read(inputs.get(family.timestep), family.to_scheduler_time)
        generation, pipeline, scheduler = self.patch.locate(self.name, timestep)
        step, index, window = generation.clock.step, generation.clock.index, generation.window
        moment = index, timestep.value
        branch, turn = generation.branch(self.name, moment, running.branch_name, inputs.get(family.prompt))

        if positions is not None and family.decode is not None:
            grids = family.decode(positions)
        else:
            grids = list(zip(sides[::3], sides[1::3], sides[2::3], strict=True))
        known = {**inputs, **running.extra_inputs} if pipeline is running.pipeline else inputs
        spans = family.visual_spans(grids, self.model_config, known, pipeline) if grids else None
        if (ranks := self._sharing_ranks(model)) is not None:
            generation.ranks = generation.ranks._replace(sequence=ranks)

        current = Pass(
            generation, self, step, index, window, branch, turn, spans, inputs, pipeline, scheduler, model, ranks
        )
        generation.traced_pass = current if current.traced else None
        self._awaiting_backward = (
            current._replace(inputs={}, pipeline=None, model=None) if torch.is_grad_enabled() else None
        )
        generation.engine.decisions.ranks = ranks or self.replicas
        generation.engine.begin_pass(step, window)
        generation.engine.count_pass()
        for feature in self.features:
            feature.begin_pass(current)
        return current

    def _sharing_ranks(self, model: Any) -> Group | None:
        if self.exchange is not None and model is not None:
            return self.exchange.group
        users_own = upstream.context_of(model)
        return None if users_own is None else Group(upstream.group_of(users_own), upstream.group_of(users_own))


class Feature:
    """One thing that a patch does to one model.

    It keeps no reference to the model or its modules, not even in a closure, so that a patched model can be
    deep-copied, and is freed as soon as it is dropped. What it needs there, it leaves in `vars(module)`. What it
    needs from pass to pass, it keeps in a `State` of the generation.
    """

    def __init__(self, patched: PatchedModel) -> None:
        self.patched, self.config = patched, patched.config

    @classmethod
    def wanted(cls, config: Config) -> bool:
        return True

    def check(self, target: object, model: Any, present: PatchedModel | None) -> None:
        """Raise unless it can be installed. Nothing has changed yet, and the `present` patch is about to go."""

    def prepare(self, target: object, model: Any) -> None:
        """Make any change that outlasts the patch. All checks have passed, and the model has no patch on it."""

    def install(self, model: Any) -> None:
        pass

    def remove(self, model: Any) -> None:
        """It is also called after an `install` that failed halfway."""

    def warm_up(self, model: Any, shape: Shape) -> None:
        """Check its own kernels for such calls now."""

    def begin_pass(self, current: Pass) -> None:
        """Before each forward pass, in plain Python. It may read from the device."""

    def around(self, current: Pass, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model's output. `call` runs the later features, then the model. Skipped when `current.traced`."""
        return call(*args, **kwargs)

    def report(self, generation: Generation, report: Report) -> Report:
        """Called once for each patched model. Equal notes are merged afterwards."""
        return report
