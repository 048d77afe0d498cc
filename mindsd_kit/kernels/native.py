"""Loads the library built from ops/, and mirrors ops/mindsd_ops.h."""

import ctypes
import functools
import itertools
import os
from importlib.util import find_spec
from typing import Any

import torch

from mindsd_kit.errors import BackendError, brief, suggest
from mindsd_kit.upstream import extension_file, is_fake

ABI_VERSION = 4
MAX_HEAD_SIZE = 256
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
INSTRUCTION_SET_VARIABLE = "MINDSD_CPU_ISA"

_OUT_OF_MEMORY = 2
_REBUILD = "install a C++ compiler and reinstall mindsd-kit (in a source folder: `pip install -e .`)"


class TensorView(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64 * 4))


class AttentionCall(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("batch", "heads", "kv_heads", "q_len", "kv_len")),
        *((name, ctypes.c_int64) for name in ("head_size", "value_size", "q_block", "kv_block", "summary_size")),
        *((name, ctypes.c_int64) for name in ("levels", "dtype", "threads")),
        ("scale", ctypes.c_double),
        ("thread_pool", ctypes.c_void_p),
        *((name, TensorView) for name in ("q", "k", "v", "out", "lse", "block_mask", "q_order", "kv_order", "kv_lens")),
        ("summary_gain", TensorView),
    )


_GROUP_FIELDS: tuple[tuple[str, Any], ...] = (
    *((name, ctypes.c_int64) for name in ("heads", "tokens", "size", "count", "group", "dtype", "threads")),
    ("thread_pool", ctypes.c_void_p),
    ("x", TensorView),
    ("metric", TensorView),
)


class GroupingCall(ctypes.Structure):
    _fields_ = (*_GROUP_FIELDS, ("order", ctypes.c_void_p))


class MomentsCall(ctypes.Structure):
    _fields_ = (*_GROUP_FIELDS, ("order", TensorView), ("means", ctypes.c_void_p), ("distances", ctypes.c_void_p))


class RiskCall(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("batch", "heads", "kv_heads", "tokens", "size", "q_block")),
        *((name, ctypes.c_int64) for name in ("kv_block", "stretches", "neighbours", "dtype", "threads")),
        ("scale", ctypes.c_double),
        ("thread_pool", ctypes.c_void_p),
        *((name, TensorView) for name in ("q", "k", "lse", "q_order", "block_mask", "key_blocks")),
        *((name, TensorView) for name in ("keys", "skipped", "offsets", "out")),
    )


class PeakCall(ctypes.Structure):
    _fields_ = (
        ("tasks", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("thread_pool", ctypes.c_void_p),
        ("multiply_adds", ctypes.POINTER(ctypes.c_int64)),
    )


_ENTRY_POINTS = {
    AttentionCall: "mindsd_block_sparse_attention",
    GroupingCall: "mindsd_group_tokens",
    MomentsCall: "mindsd_group_moments",
    RiskCall: "mindsd_row_risks",
    PeakCall: "mindsd_multiply_adds",
}


def view(tensor: torch.Tensor | None) -> TensorView:
    """Point at a tensor, which the caller keeps alive. Axes of length 1 broadcast."""
    if tensor is None:
        return TensorView()
    strides = (0 if length == 1 else stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return TensorView(tensor.data_ptr(), tuple(strides))


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    spec = find_spec("mindsd_kit.kernels._kernels")
    if spec is None:
        return f"the native library was not built; {_REBUILD}"
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        return f"the native library does not load ({error}); {_REBUILD}"
    if library.mindsd_abi_version() != ABI_VERSION:
        return f"the native library is from another version; {_REBUILD}"
    library.mindsd_instruction_set.argtypes = (ctypes.c_int64,)
    library.mindsd_instruction_set.restype = ctypes.c_char_p
    for call, name in _ENTRY_POINTS.items():
        getattr(library, name).argtypes = (ctypes.POINTER(call), ctypes.c_int64)
    return library


def why_missing() -> str | None:
    library = _load()
    return library if isinstance(library, str) else None


def refusal(*tensors: torch.Tensor) -> str | None:
    """Why native code cannot read these tokens, which share a device and a dtype. None if it can."""
    first = tensors[0]
    if first.device.type != "cpu":
        return f"it needs CPU tensors, not {first.device.type}"
    if first.dtype not in DTYPES:
        return f"it takes float32, float16 and bfloat16, not {first.dtype}"
    if (size := max(x.shape[3] for x in tensors)) > MAX_HEAD_SIZE:
        return f"it takes head sizes up to {MAX_HEAD_SIZE}, not {size}"
    return "it cannot read fake tensors" if is_fake(first) else why_missing()


def _library() -> ctypes.CDLL:
    library = _load()
    if isinstance(library, str):
        raise BackendError(library)
    return library


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The kernel variants that this processor runs, fastest first."""
    names = map(_library().mindsd_instruction_set, itertools.count())
    return tuple(name.decode() for name in itertools.takewhile(bool, names))


def instruction_set() -> str:
    """The variant in use."""
    name = os.environ.get(INSTRUCTION_SET_VARIABLE, "").lower() or instruction_sets()[0]
    if name not in instruction_sets():
        raise BackendError(
            f"{INSTRUCTION_SET_VARIABLE}={brief(name)} does not run here; {suggest(name, instruction_sets())}"
        )
    return name


@functools.cache
def torch_thread_pool() -> int | None:
    """The entry point of the OpenMP runtime that torch has loaded. Without one, the library starts threads."""
    try:
        return ctypes.cast(ctypes.CDLL(extension_file()).GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


def run(call: AttentionCall | GroupingCall | MomentsCall | RiskCall | PeakCall) -> None:
    """Execute the call on torch's threads. ctypes releases the GIL meanwhile."""
    call.threads, call.thread_pool = torch.get_num_threads(), torch_thread_pool()
    status = getattr(_library(), _ENTRY_POINTS[type(call)])(call, instruction_sets().index(instruction_set()))
    if status == _OUT_OF_MEMORY:
        raise MemoryError("the cpu back end could not allocate its working memory")
    if status:
        raise BackendError("the cpu back end refused the call: a size, a token order or a key length is out of range")


def multiply_adds(tasks: int) -> int:
    """Run multiply-adds that touch no memory on every thread, and return how many."""
    done = ctypes.c_int64()
    run(PeakCall(tasks, multiply_adds=ctypes.pointer(done)))
    return done.value
