"""Weights that lie on disk. They are views of a mapped file, so the system reads them when they are used."""

import ctypes
import mmap
import tempfile
from collections.abc import Iterable

import numpy as np
import torch

from mindsd_kit.errors import OutOfMemoryError
from mindsd_kit.kernels.profile.store import cache_folder
from mindsd_kit.loading.memory import upstream

# Flags of a page in Linux's /proc/self/pagemap.
_OF_FILE, _SWAPPED, _PRESENT = (np.uint64(1 << bit) for bit in (61, 62, 63))


def move_to_disk(tensors: Iterable[torch.Tensor]) -> None:
    """Those that are views of a checkpoint's own file stay so. The rest get a file that goes when they do."""
    loose = [x for x in tensors if _pages(x) and not is_mapped(x)]
    if not loose:
        return
    folder = cache_folder()  # /tmp may be memory.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix="weights-") as file:
            torch.save([x.data.as_subclass(torch.Tensor) for x in loose], file.name)
            mapped = torch.load(file.name, mmap=True, weights_only=True)
    except (OSError, RuntimeError) as error:
        raise OutOfMemoryError(
            f"the weights do not fit in host memory, and cannot be written to {folder} ({error}); "
            "make room there, or set MINDSD_CACHE_DIR to a folder on another disk"
        ) from None
    for x, view in zip(loose, mapped, strict=True):
        x.data = view


def is_mapped(tensor: torch.Tensor) -> bool:
    if not (pages := _pages(tensor)):
        return False
    ctypes.string_at(pages.start * mmap.PAGESIZE, 1)  # A page has no flags until it is read.
    return bool((_flags(pages[:1]) & _OF_FILE).any())


def release(tensors: Iterable[torch.Tensor]) -> None:
    """Gives back the memory that mapped tensors took when they were read. Their values stay."""
    for pages in filter(None, map(_pages, tensors)):
        flags = _flags(pages)
        in_use = flags[(flags & (_PRESENT | _SWAPPED)) != 0]
        # A page that has been written to, as by fusing a LoRA, is no longer the file's, and would be lost.
        if len(in_use) and (in_use & _OF_FILE).all():
            start, size = ctypes.c_void_p(pages.start * mmap.PAGESIZE), ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)


def _pages(tensor: torch.Tensor) -> range:
    """The numbers of the pages that lie wholly inside it."""
    if not tensor.is_cpu or upstream.inner_tensors(tensor) is not None:
        return range(0)
    start = tensor.data_ptr()
    room = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
    return range(-(-start // mmap.PAGESIZE), (start + min(tensor.nbytes, room)) // mmap.PAGESIZE)


def _flags(pages: range) -> np.ndarray:
    """Empty where the system does not show them."""
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            file.seek(8 * pages.start)
            flags = np.frombuffer(file.read(8 * len(pages)), np.uint64)
    except OSError:
        return np.empty(0, np.uint64)
    return flags if len(flags) == len(pages) else flags[:0]
