"""Puts the fast decode on a VAE and takes it off. Only its `decode` method changes."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DecoderOutput

from mindsd_kit import subclass
from mindsd_kit.vae import chunks, upstream
from mindsd_kit.vae.fast import FastDecoder
from mindsd_kit.vae.working_copy import why_it_cannot_be_copied

_DECODER, _LIMIT, _TILING = "_mindsd_decoder", "_mindsd_decode_bytes", "_mindsd_tiling"
_is_on_every_rank: ContextVar[Callable[[], bool]] = ContextVar("is_on_every_rank", default=lambda: False)


def install(vae: Any, decoder: FastDecoder) -> None:
    """A VAE that is not known stays as it is."""
    if chunks.is_known(vae):
        subclass.apply(vae, _methods)
        vars(vae)[_DECODER] = decoder


def remove(vae: Any, decoder: FastDecoder) -> None:
    """A later patch of a pipeline that shares the VAE stays."""
    if decoder_of(vae) is decoder:
        del vars(vae)[_DECODER]
        subclass.undo(vae, _methods)


def decoder_of(vae: object) -> FastDecoder | None:
    return getattr(vae, "__dict__", {}).get(_DECODER)


def limit_memory(vae: torch.nn.Module, limit: int | None) -> None:
    """The fast decode takes at most these bytes, however many are free."""
    vars(vae)[_LIMIT] = limit


def require_tiling(vae: Any, wanted: bool) -> None:
    """Always the VAE's own tiles, or never any. The fast decode then makes no choice of its own."""
    vars(vae)[_TILING] = wanted
    (vae.enable_tiling if wanted else vae.disable_tiling)()


@contextlib.contextmanager
def on_every_rank(is_now: Callable[[], bool]) -> Iterator[None]:
    """Inside, `vae.decode` is split over the ranks while `is_now()`. Elsewhere one rank may be decoding alone."""
    token = _is_on_every_rank.set(is_now)
    try:
        yield
    finally:
        _is_on_every_rank.reset(token)


@torch.no_grad()
def decode_in_chunks(vae: Any, latents: torch.Tensor, *args: Any, **kwargs: Any) -> Iterator[torch.Tensor]:
    """`vae.decode(latents)[0]`, a few frames at a time where the VAE works that way.

    Under `decode: fast` on several ranks, all of them must read it to its end.
    """
    kwargs.pop("return_dict", None)
    if (decoder := _usable_decoder(vae)) is not None:
        upstream.bring_to_device(vae)
        named = _by_name(type(vae), args, kwargs)
        yield from decoder.decode(vae, latents, named, _most_bytes(vae), may_split=True)
    elif chunks.is_known(vae) and not vae.use_tiling and not (vae.use_slicing and len(latents) > 1):
        upstream.bring_to_device(vae)
        yield from chunks.decode(vae, latents, *args, **kwargs)
    else:
        yield from chunks.whole(vae, latents, *args, **kwargs)


def _usable_decoder(vae: Any) -> FastDecoder | None:
    decoder = decoder_of(vae)
    if decoder is None:
        return None
    if reason := "its own tiles were asked for" if vars(vae).get(_TILING) else why_it_cannot_be_copied(vae):
        decoder.note = f"the VAE decoded as stock, because {reason}"
        return None
    return decoder


def _most_bytes(vae: Any) -> float | None:
    """None where tiles are forbidden."""
    return None if vars(vae).get(_TILING) is False else vars(vae).get(_LIMIT) or math.inf


def _by_name(vae_class: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `decode` that follow the latents, such as LTX's timestep."""
    return dict(list(upstream.decode_signature(vae_class).bind(None, None, *args, **kwargs).arguments.items())[2:])


def _methods(base: Any) -> dict[str, Any]:
    @functools.wraps(base.decode)
    def decode(self: Any, z: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_learning = torch.is_grad_enabled() and (z.requires_grad or self.training)
        if torch.compiler.is_compiling() or is_learning or (decoder := _usable_decoder(self)) is None:
            return base.decode(self, z, *args, **kwargs)
        named = _by_name(base, args, kwargs)
        return_dict = named.pop("return_dict", True)
        upstream.bring_to_device(self)
        parts = list(decoder.decode(self, z, named, _most_bytes(self), may_split=_is_on_every_rank.get()()))
        frames = torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]
        return DecoderOutput(sample=frames) if return_dict else (frames,)

    return {"decode": decode}
