"""Resolves `--device` and `--dtype`, and tells when a device is full."""

import contextlib
import gc
from collections.abc import Iterator

import torch

from mindsd_kit.errors import ArgumentError, MindsdError, OutOfMemoryError, brief, suggest

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_SHORT_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def pick_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    available = ["cpu"]
    if accelerator is not None:
        available += [accelerator.type, *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if name.lower() == "auto":
        return accelerator or torch.device("cpu")
    if name.lower() not in available:
        raise ArgumentError(f"--device {brief(name)} is not available here. Choose from: auto, {', '.join(available)}")
    return torch.device(name.lower())


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    name = _SHORT_NAMES.get(name.lower(), name.lower())
    if name in _DTYPES:
        return _DTYPES[name]
    if name != "auto":
        raise ArgumentError(f"--dtype {brief(name)} is not supported; {suggest(name, ['auto', *_DTYPES])}")
    if device.type == "cpu":
        return torch.float32  # On many processors, torch's half-precision products are far slower.
    lacks_bfloat16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if lacks_bfloat16 else torch.bfloat16


@contextlib.contextmanager
def out_of_memory_explained(fix: str) -> Iterator[None]:
    try:
        yield
    except MindsdError:
        raise
    except Exception as error:
        # The CPU's allocator and some vendors' raise a plain RuntimeError.
        says_so = any(words in str(error).lower() for words in ("out of memory", "can't allocate memory"))
        if says_so or isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise OutOfMemoryError(f"out of memory; {fix}") from None
        raise


def free_memory(pipeline: object = None) -> None:
    if hasattr(pipeline, "maybe_free_model_hooks"):
        pipeline.maybe_free_model_hooks()  # A call that ends early leaves offloaded components on the device.
    if torch.accelerator.is_available():
        gc.collect()
        torch.get_device_module().empty_cache()
