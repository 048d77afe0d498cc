"""A patch on one model: its passes, and what becomes of one of its attention calls."""

import inspect
import itertools
import weakref
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from mindsd_kit.arguments import softmax_scale
from mindsd_kit.errors import ConfigError
from mindsd_kit.kernels.ordering import inverse, reorder
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.models import Family, find_modules
from mindsd_kit.models.padding import Padding
from mindsd_kit.parallel.exchange import Exchange
from mindsd_kit.parallel.groups import Group
from mindsd_kit.patching import dense, ulysses, upstream
from mindsd_kit.patching.calls import SdpaCall, Split
from mindsd_kit.patching.passes import Pass
from mindsd_kit.patching.patch_state import Patch
from mindsd_kit.sparse.engine import Engine
from mindsd_kit.sparse.schedule import Layer, Settings

if TYPE_CHECKING:
    from mindsd_kit.patching.features.feature import Feature

NO_SDPA = "the attention processor made no SDPA call"
ALWAYS_DENSE = -1  # in place of a layer number: cross-attention, which is not counted
BRANCH_NAME: ContextVar[str | None] = ContextVar("mindsd_kit_branch", default=None)  # from `cache_context`
ENTERED: "ContextVar[tuple[PatchedModel, Group | None] | None]" = ContextVar("mindsd_kit_entered", default=None)


@torch.inference_mode(False)
def tag(number: int) -> torch.Tensor:
    """A number that torch.compile takes as an input. It would specialise on a Python int, and recompile."""
    return torch.tensor(number, device="cpu")


def patched_model_of(model: object) -> "PatchedModel | None":
    return getattr(model, "__dict__", {}).get("_mindsd_patched")


def sharing_ranks() -> Group | None:
    """Those among which this thread's pass is split, by the `ulysses` key or by the user."""
    return entered[1] if (entered := ENTERED.get()) else None


class PatchedModel:
    """One patched model. It holds no reference to the model, so a dropped pipeline is freed at once."""

    _by_number: ClassVar["weakref.WeakValueDictionary[int, PatchedModel]"] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, name: str, model: torch.nn.Module, family: Family, patch: Patch) -> None:
        self.name, self.family, self.patch, self.config = name, family, patch, patch.config
        self.features: list[Feature] = []
        self.exchange: Exchange | None = None  # with `ulysses`
        self.pair: Group | None = None  # with `guidance_parallel`: this rank and its twin in the other branch
        self.forward_parameters = tuple(inspect.signature(type(model).forward).parameters)[1:]
        self.model_config = getattr(model, "config", None)
        self.layer_count = len(find_modules(model, family.self_attention))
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

    @property
    def current(self) -> Pass | None:
        """This thread's pass. Gradient checkpointing repeats blocks after their pass, and on another thread."""
        return self.patch.pass_of(self) or self._awaiting_backward

    @property
    def engine(self) -> Engine:
        return (current.generation if (current := self.current) else self.patch.generation).engine

    @property
    def is_entered(self) -> bool:
        """Whether this thread is inside the model's own, uncompiled `__call__`."""
        return (entered := ENTERED.get()) is not None and entered[0] is self

    def agree(self, statistic: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks that share this pass, so that all of them decide alike."""
        return statistic if (ranks := sharing_ranks()) is None else ranks.add_up(statistic)

    def agree_across_branches(self, statistic: torch.Tensor) -> torch.Tensor:
        """The same, over both guidance branches where they run side by side. Both must ask in the same pass."""
        return self.agree(statistic) if self.pair is None else self.pair.add_up(self.agree(statistic))

    def begin_pass(
        self, inputs: Mapping[str, torch.Tensor], sides: Sequence[int], positions: torch.Tensor | None, model: Any
    ) -> Pass:
        """Make the record, from forward's tensors, and from the sides of the grids or a tensor of positions."""
        family, timestep = self.family, inputs.get(self.family.timestep)
        # With a timestep per token, conditioning tokens have lower ones.
        time = None if timestep is None or timestep.is_meta else float(timestep.max())
        convert, per_token = family.to_scheduler_time, timestep is not None and timestep.ndim > 1
        reading = (time if time is None or convert is None else convert(time)), convert is not None, per_token
        generation, pipeline, scheduler = self.patch.locate(self.name, *reading)
        step, index, window = generation.clock.step, generation.clock.index, generation.window
        branch = generation.branch(self.name, (index, time), BRANCH_NAME.get(), inputs.get(family.prompt))

        if positions is not None and family.decode is not None:
            grids = family.decode(positions)
        else:
            grids = list(zip(sides[::3], sides[1::3], sides[2::3], strict=True))
        pictures = family.pictures(grids, self.model_config, inputs, pipeline) if grids else None
        current = Pass(generation, step, index, window, branch, pictures, inputs, pipeline, scheduler, model)
        generation.passes[self] = current
        self._awaiting_backward = (
            current._replace(inputs={}, pipeline=None, model=None) if torch.is_grad_enabled() else None
        )
        generation.engine.begin_pass(step, window)
        for feature in self.features:
            feature.begin_pass(current)
        return current

    def answer(self, layer: int, call: SdpaCall, kernel: str, split: Split) -> torch.Tensor:
        """Decide and run an SDPA call in one go. Compiled code and a split must, as they learn its length only now."""
        if layer == ALWAYS_DENSE or not call.is_self_attention():
            return dense.attend(self, call, kernel, False)

        def run(call: SdpaCall) -> torch.Tensor:
            settings = self.settings(layer, call.query.shape[2], call.query.device, split)
            out = self.attend(layer, settings, call, split) if settings else None
            return dense.attend(self, call, kernel, True) if out is None else out

        return self.exchange.attend(layer, call, run) if self.exchange and self.exchange.is_active else run(call)

    def note_bypass(self, layer: int, tokens: float, device: torch.device, split: Split) -> None:
        """Count a layer whose processor has computed attention by other means than SDPA."""
        if self.exchange and self.exchange.is_active:
            raise ConfigError(f"ulysses: layer {layer} of {self.name} cannot be split, as {NO_SDPA}; write 1")
        if self.settings(layer, tokens, device, split):
            self.fall_back(layer, NO_SDPA)

    def settings(self, layer: int, tokens: float, device: torch.device | None, split: Split) -> Settings | None:
        """How this layer is to be sparse. None means dense, and has been counted."""
        settings = None if layer == ALWAYS_DENSE else self.engine.settings(self._layer(layer), tokens, device)
        if settings is None:
            return None
        if (current := self.current) is None:  # A ControlNet may borrow the model's blocks between its passes.
            self.fall_back(layer, "called from outside the model")
        elif not current.pictures:
            self.fall_back(layer, "the tokens form no grid")
        elif split.ring > 1 or (split.ulysses > 1 and not self.family.parallel):
            self.fall_back(layer, "this kind of context parallelism")
        elif upstream.SPLIT_UNSEEN in current.generation.records:
            self.fall_back(layer, upstream.SPLIT_UNSEEN)
        else:
            return settings
        return None

    def attend(self, layer: int, settings: Settings, call: SdpaCall, split: Split) -> torch.Tensor | None:
        """The sparse result. None means dense, and has been counted."""
        current, scale = self.current, softmax_scale(call.scale, call.query.shape[3])
        assert current is not None
        spans = self.family.fit(current.pictures or (), call.query.shape[2])
        if spans is None:
            self.fall_back(layer, "the tokens do not match the grid")
        elif call.is_causal or call.dropout_p:
            self.fall_back(layer, "causal attention or dropout")
        elif (padded := self.family.padding(call.query, call.key, call.attn_mask, scale)) is None:
            self.fall_back(layer, "a mask other than key padding")
        else:
            out = self._attend_in_order(layer, settings, padded, call.value, scale, spans, split)
            if out is not None and padded.zero_rows and padded.real_keys is not None:
                return torch.where(padded.real_keys[:, None, :, None], out, 0)
            return out
        return None

    def _attend_in_order(
        self,
        layer: int,
        settings: Settings,
        padded: Padding,
        value: torch.Tensor,
        scale: float,
        spans: tuple[Span, ...],
        split: Split,
    ) -> torch.Tensor | None:
        """diffusers' Ulysses interleaves the ranks' text and picture tokens. Undone, the plan is one process's."""
        arrival = natural = None
        if split.ulysses > 1 and spans[0].grid is None:
            text, tokens = spans[0].length, value.shape[2]
            arrival = ulysses.arrival_order(text, tokens - text, split.ulysses, value.device)
            natural = inverse(arrival)
        q, k, v = (reorder(x, natural) for x in (padded.q, padded.k, value))
        real = padded.real_keys
        key_mask = real if real is None or natural is None else real[:, natural[0, 0]]
        layout = TokenLayout(spans, key_mask)
        out = self.engine.attend(q, k, v, layout, self._layer(layer), settings, scale)
        return None if out is None else reorder(out, arrival)

    def fall_back(self, layer: int, reason: str) -> None:
        self.engine.fall_back(self._layer(layer), reason)

    def _layer(self, number: int) -> Layer:
        return Layer(self.name, number, self.layer_count)
