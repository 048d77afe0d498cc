"""What becomes of one intercepted self-attention call: sparse, or dense with a reason."""

from typing import NamedTuple

import torch

from mindsd_kit.arguments import softmax_scale
from mindsd_kit.errors import ConfigError
from mindsd_kit.kernels.ordering import inverse, reorder
from mindsd_kit.layout import TokenLayout
from mindsd_kit.models.sdpa_call import SdpaCall
from mindsd_kit.patching import dense, upstream
from mindsd_kit.patching.patched_model import PatchedModel
from mindsd_kit.sparse.schedule import Settings

NO_SDPA = "the attention processor made no SDPA call"
ALWAYS_DENSE = -1  # in place of a layer number: cross-attention, which is not counted


class Degrees(NamedTuple):
    """Of the context parallelism that the user has set up with diffusers' `enable_parallelism`."""

    ulysses: int = 1
    ring: int = 1


def answer(patched: PatchedModel, layer: int, call: SdpaCall, kernel: str, degrees: Degrees) -> torch.Tensor:
    """Decide and run an SDPA call in one go. Compiled code and Ulysses must, as they learn its length only now."""
    if layer == ALWAYS_DENSE or not call.is_self_attention():
        return dense.attend(patched, call, kernel, False)

    def run(call: SdpaCall) -> torch.Tensor:
        settings = settings_for(patched, layer, call.query.shape[2], call.query.device, degrees)
        out = attend(patched, layer, settings, call, kernel, degrees) if settings else None
        return dense.attend(patched, call, kernel, True) if out is None else out

    return patched.exchange.attend(layer, call, run) if patched.exchange and patched.exchange.is_active else run(call)


def note_bypass(patched: PatchedModel, layer: int, tokens: float, device: torch.device, degrees: Degrees) -> None:
    """Count a layer whose processor has computed attention by other means than SDPA."""
    if patched.exchange and patched.exchange.is_active:
        raise ConfigError(f"ulysses: layer {layer} of {patched.name} cannot be split, as {NO_SDPA}; write 1")
    if settings_for(patched, layer, tokens, device, degrees):
        fall_back(patched, layer, NO_SDPA)


def fall_back(patched: PatchedModel, layer: int, reason: str) -> None:
    patched.engine.fall_back(patched.layer(layer), reason)


def settings_for(
    patched: PatchedModel, layer: int, tokens: float, device: torch.device | None, degrees: Degrees
) -> Settings | None:
    """How this layer is to be sparse. None means dense, and has been counted."""
    settings = None if layer == ALWAYS_DENSE else patched.engine.settings(patched.layer(layer), tokens, device)
    if settings is None:
        return None
    if (current := patched.current) is None:  # A ControlNet may borrow the model's blocks between its passes.
        fall_back(patched, layer, "called from outside the model")
    elif not current.spans:
        fall_back(patched, layer, "the tokens form no grid")
    elif degrees.ring > 1 or (degrees.ulysses > 1 and not patched.family.parallel):
        fall_back(patched, layer, "this kind of context parallelism")
    elif upstream.may_be_split_unseen(current.model):
        fall_back(patched, layer, upstream.SPLIT_UNSEEN)
    else:
        return settings
    return None


def attend(
    patched: PatchedModel, layer: int, settings: Settings, call: SdpaCall, kernel: str, degrees: Degrees
) -> torch.Tensor | None:
    """The sparse result. None means dense, and has been counted."""
    current, tokens, scale = patched.current, call.query.shape[2], softmax_scale(call.scale, call.query.shape[3])
    assert current is not None
    if (spans := patched.family.fit(current.spans or (), tokens)) is None:
        fall_back(patched, layer, "the tokens do not match the grid")
    elif call.is_causal or call.dropout_p:
        fall_back(patched, layer, "causal attention or dropout")
    elif (padded := patched.family.padding(call.query, call.key, call.attn_mask, scale)) is None:
        fall_back(patched, layer, "a mask other than key padding")
    else:
        arrival = natural = None
        if degrees.ulysses > 1 and spans[0].grid is None:  # In their natural order, the plan is one process's.
            arrival = _arrival_order(spans[0].length, tokens, degrees.ulysses, call.value.device)
            natural = inverse(arrival)
        q, k, v = (reorder(x, natural) for x in (padded.q, padded.k, call.value))
        real = padded.real_keys
        layout = TokenLayout(spans, real if real is None or natural is None else real[:, natural[0, 0]])
        out = patched.engine.attend(q, k, v, layout, patched.layer(layer), settings, scale, upstream.dense_path(kernel))
        return None if out is None else padded.zero_padded_rows(reorder(out, arrival))
    return None


def _arrival_order(text: int, total: int, degree: int, device: torch.device) -> torch.Tensor:
    """`[1, 1, S]`: the token at each position. In diffusers' Ulysses, each rank sends its text, then its image."""
    tokens = torch.arange(total, device=device)
    shares = zip(tokens[:text].tensor_split(degree), tokens[text:].tensor_split(degree), strict=True)
    return torch.cat([part for share in shares for part in share])[None, None]
