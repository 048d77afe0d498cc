"""The patch's state for one model, and what it does with one of that model's attention calls."""

import inspect
import itertools
import weakref
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn

from mindsd_kit.backends.dense import dense_attention
from mindsd_kit.layers.arguments import softmax_scale
from mindsd_kit.layers.fused import mask_and_bias
from mindsd_kit.layout import TokenLayout
from mindsd_kit.patching.families import Family, Spans
from mindsd_kit.patching.steps import StepTracker
from mindsd_kit.runtime.engine import Engine
from mindsd_kit.runtime.schedule import Layer, Settings

NATIVE = "native"
ALWAYS_DENSE = -1  # in place of a layer number: cross-attention, which is not counted


class SdpaCall(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def is_self_attention(self) -> bool:
        """An adapter may make a second call from the same module, on keys of its own."""
        return self.query.ndim == 4 and self.query.shape[2] == self.key.shape[2]

    def autocast(self) -> "SdpaCall":
        """The call as autocast would pass it on."""
        device = self.query.device.type
        if device == "meta" or not torch.is_autocast_enabled(device):
            return self
        dtype, mask = torch.get_autocast_dtype(device), self.attn_mask
        q, k, v = (x.to(dtype) for x in self[:3])
        if mask is not None and mask.is_floating_point():
            mask = mask.to(dtype)
        return SdpaCall(q, k, v, mask, *self[4:])


@torch.inference_mode(False)
def tag(number: int) -> torch.Tensor:
    """A number that torch.compile takes as an input. It would specialise on a Python int, and recompile."""
    return torch.tensor(number, device="cpu")


class Site:
    """One patched model. It holds no reference to the model, so a dropped pipeline is freed at once."""

    _by_number: ClassVar["weakref.WeakValueDictionary[int, Site]"] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, name: str, model: torch.nn.Module, family: Family, engine: Engine, steps: StepTracker) -> None:
        self.name, self.family, self.engine = name, family, engine
        self.forward_parameters = tuple(inspect.signature(type(model).forward).parameters)[1:]
        self._steps, self._model_config = steps, model.config
        self._layer_count = len(family.attention_modules(model, family.attention))
        self._spans: Spans | None = None
        number = next(self._numbers)
        self.tag = tag(number)
        self._by_number[number] = self

    @classmethod
    def tagged(cls, site_tag: torch.Tensor) -> "Site":
        return cls._by_number[int(site_tag)]

    def observe(self, timestep: torch.Tensor, layout_inputs: list[torch.Tensor]) -> None:
        """Learn the step and the layout from the inputs of a forward pass."""
        # With a timestep per token, conditioning tokens have lower ones.
        self._steps.observe(float(timestep.max()) * self.family.timestep_scale)
        self._spans = self.family.layout(self._model_config, *layout_inputs)

    def settings(self, layer: int, parallel: bool) -> Settings | None:
        """How this layer is to be sparse. None means dense, and has been counted."""
        if layer == ALWAYS_DENSE:
            return None
        if self._spans is None:
            self.fall_back(layer, "the tokens form no grid")
            return None
        settings = self.engine.settings(self._layer(layer), TokenLayout(self._spans).length)
        if settings and parallel:
            self.fall_back(layer, "context parallelism")
            return None
        return settings

    def attend(self, layer: int, settings: Settings, call: SdpaCall) -> torch.Tensor | None:
        """The sparse result. None means dense, and has been counted."""
        q, k, v, mask = call.query, call.key, call.value, call.attn_mask
        layout = TokenLayout(self._spans or ())
        if q.shape[2] != layout.length:
            self.fall_back(layer, "the tokens do not match the grid")
        elif call.is_causal or call.dropout_p:
            self.fall_back(layer, "causal attention or dropout")
        elif mask is not None and (mask.dtype != torch.bool or mask.shape[1:] != (1, 1, layout.length)):
            self.fall_back(layer, "a mask other than key padding")
        else:
            layout = TokenLayout(layout.spans, None if mask is None else mask[:, 0, 0])
            scale = softmax_scale(call.scale, q.shape[3])
            return self.engine.attend(q, k, v, layout, self._layer(layer), settings, scale)
        return None

    def attend_dense(self, call: SdpaCall, kernel: str) -> torch.Tensor:
        """Run on the diffusers attention back end that the user chose. On an NPU, the default is our fused one."""
        q, k, v = call.query, call.key, call.value
        if kernel != NATIVE:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return dispatch_attention_fn(q, k, v, *call[3:], backend=kernel).transpose(1, 2)
        if q.device.type != "npu" or call.dropout_p or q.ndim != 4:
            return F.scaled_dot_product_attention(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)
        allowed, bias = mask_and_bias(call.attn_mask, None, q, k)
        scale, options = softmax_scale(call.scale, q.shape[3]), self.engine.dense_options()
        return dense_attention(q, k, v, scale, allowed=allowed, bias=bias, causal=call.is_causal, **options)

    def fall_back(self, layer: int, reason: str) -> None:
        self.engine.fall_back(self._layer(layer), reason)

    def _layer(self, number: int) -> Layer:
        return Layer(self.name, number, self._layer_count)
