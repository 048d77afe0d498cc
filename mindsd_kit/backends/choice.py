"""Which back end runs a call."""

import functools
import logging
from typing import NamedTuple, Protocol

import torch

from mindsd_kit.backends import cpu, reference
from mindsd_kit.errors import BackendError, brief
from mindsd_kit.plan import BlockPlan

logger = logging.getLogger("mindsd_kit")


class Backend(Protocol):
    """A back end is a module with these names."""

    MIN_TOKENS: int  # the shortest sequence on which planning and a sparse call beat dense attention

    def refusal(self, q: torch.Tensor, v: torch.Tensor) -> str | None:
        """Why these inputs cannot run here, or None if they can."""

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        plan: BlockPlan,
        scale: float,
        out: torch.Tensor,
        lse: torch.Tensor,
    ) -> None:
        """Execute a checked plan on non-empty BNSD tensors, filling `out` and `lse`."""


BACKENDS: dict[str, Backend] = {"reference": reference, "cpu": cpu}
_KERNEL_FOR_DEVICE = {"cpu": "cpu"}


class Choice(NamedTuple):
    name: str
    fallback: str | None = None  # why `auto` had to settle for the reference back end


def check_available(requested: str) -> None:
    if requested != "auto" and requested not in BACKENDS:
        raise BackendError(f"backend={brief(requested)} is not in this version; use auto, {', '.join(BACKENDS)}")


def choose_backend(requested: str, q: torch.Tensor, v: torch.Tensor) -> Choice:
    """Resolve `auto`, or raise if a named back end cannot take the inputs."""
    if requested == "auto":
        name = _KERNEL_FOR_DEVICE.get(q.device.type)
        if name is None:
            return Choice("reference", f"there is no sparse kernel for {q.device.type} devices")
        refusal = BACKENDS[name].refusal(q, v)
        return Choice("reference", f"the {name} back end cannot run: {refusal}") if refusal else Choice(name)
    check_available(requested)
    if refusal := BACKENDS[requested].refusal(q, v):
        raise BackendError(f"backend={requested!r} cannot run this call: {refusal}. backend='auto' falls back")
    return Choice(requested)


@functools.lru_cache(maxsize=64)
def announce_fallback(reason: str) -> None:
    """Warn once for each reason."""
    logger.warning("mindsd-kit is using its slower reference back end, because %s", reason)
