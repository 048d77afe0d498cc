"""What the planning operators' kernel records have in common."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from mindsd_kit.errors import ArgumentError
from mindsd_kit.kernels import gpu, native
from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.kernels.dispatch import REFERENCE, Kernel
from mindsd_kit.kernels.first_use import Comparison, SeededTensors
from mindsd_kit.kernels.ordering import without_autocast
from mindsd_kit.plan import BlockPlan

Case = Callable[..., list[Comparison]]
_MAX_HEAD_SIZE = 256


def reference_kernel(run: Callable[..., Any]) -> Kernel[Any]:
    return Kernel("plain torch", REFERENCE, run)


def native_kernel(run: Callable[..., Any]) -> Kernel[Any]:
    return Kernel("the native kernel", "cpu", run, lambda x, *_: native.refusal(x))


def triton_kernel(operator: str, case: Case, limit: Callable[..., str | None] | None = None) -> Kernel[Any]:
    """The function `operator` of `planning/<operator>/triton.py`, imported on first use. `limit` replaces the usual."""

    def run(*arguments: Any) -> Any:
        with gpu.launching_on(arguments[0].device):
            return getattr(import_module(f"mindsd_kit.kernels.planning.{operator}.triton"), operator)(*arguments)

    def refusal(*arguments: Any) -> str | None:
        return gpu.refusal(arguments[0]) or (limit or head_size_limit)(*arguments)

    return Kernel(f"Triton's {operator} kernel", "triton", run, refusal, case)


def npu_kernel(run: Callable[..., Any], case: Case, limit: Callable[..., str | None] = lambda *_: None) -> Kernel[Any]:
    """Torch operators, chosen so that CANN runs them on the AI Cores in few launches."""

    def in_own_dtypes(*arguments: Any) -> Any:
        with without_autocast(arguments[0].device):
            return run(*arguments)

    def refusal(*arguments: Any) -> str | None:
        too_wide = "it does not take float64" if arguments[0].dtype == torch.float64 else None
        return vendor.why_elsewhere(arguments[0]) or too_wide or limit(*arguments)

    return Kernel(f"Ascend's {run.__name__} kernel", "npu", in_own_dtypes, refusal, case)


def head_size_limit(x: torch.Tensor, *_: object) -> str | None:
    return f"it takes head sizes up to {_MAX_HEAD_SIZE}, not {x.shape[3]}" if x.shape[3] > _MAX_HEAD_SIZE else None


def key_order_type(plan: BlockPlan) -> torch.dtype:
    """Triton compiles a kernel for each, so it is part of an operator's variant."""
    return torch.int64 if plan.key_order is None else plan.key_order.dtype


def like_reference(reference: Callable[..., Any], example: Callable[..., tuple[Any, ...]], limit: float) -> Case:
    """The first-use case that holds a kernel against the reference, on the CPU arguments that `example` draws."""

    def case(run: Callable[..., Any], draw: SeededTensors, *variant: Any) -> list[Comparison]:
        arguments = example(draw, *variant)
        results = run(*(_sent(x, draw.device) for x in arguments)), reference(*arguments)
        got, expected = (x if isinstance(x, tuple) else (x,) for x in results)
        return [(ours, theirs, limit) for ours, theirs in zip(got, expected, strict=True) if theirs is not None]

    return case


def _sent(x: Any, device: torch.device) -> Any:
    return x.to(device) if hasattr(x, "to") else x


def check_native_part(x: torch.Tensor, order: torch.Tensor, metric: torch.Tensor | None, group: int) -> None:
    """Native code trusts these shapes."""
    square = (*x.shape[:2], x.shape[3], x.shape[3])
    fits = x.numel() > 0 and group > 0 and order.shape in ((1, 1, x.shape[2]), x.shape[:3]) and order.is_cpu
    if not fits or (
        metric is not None and (metric.shape, metric.dtype, metric.is_cpu) != (square, torch.float32, True)
    ):
        raise ArgumentError(f"the order, the metric or group={group} does not suit one sample of shape {list(x.shape)}")
