"""Counts and compiles the launches of a call on meta tensors, for a GPU that is not there.

Meta tensors have no values, so a call that waits for the device raises. Counting works in any process. Compiling needs
one that imported Triton without TRITON_INTERPRET, which `in_compiling_process` starts.
"""

import contextlib
import json
import os
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindsd_kit.kernels import gpu

SHARED_MEMORY = {"sm_80": 166_912, "sm_89": 101_376, "sm_90": 232_448, "sm_120": 101_376, "gfx942": 65_536}
OLDEST_TRITON = "3.6.0"
_NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "lift_fresh")


class Record(TorchDispatchMode):
    """A torch operator counts as one launch, though a few, such as a long sort, take several."""

    def __init__(self):
        super().__init__()
        self.launches = []  # names, in order; torch's start with "aten."
        self.compiled = []  # the compiled kernel of each Triton launch
        self.peak_bytes = 0  # of the tensors made inside
        self._alive = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "mindsd_kit":  # Run our own operators' bodies, not their shape functions.
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **(kwargs or {}))
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        inputs, outputs = (_storages(x) for x in ((args, kwargs), result))
        made = outputs.keys() - inputs.keys()
        for key in made:
            self._alive[key] = outputs[key].nbytes()
            weakref.finalize(outputs[key], self._alive.pop, key, None)
        self.peak_bytes = max(self.peak_bytes, sum(self._alive.values()))
        if outputs and (made or func._schema.is_mutable) and not func.__name__.startswith(_NO_LAUNCH):
            self.launches.append(str(func))
        return result


def _storages(tree):
    tensors = (x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_meta)
    return {x.untyped_storage()._cdata: x.untyped_storage() for x in tensors}


@contextlib.contextmanager
def without_gpu(architecture="sm_90", compile=False):
    """Yields a `Record`. Inside, Triton kernels take meta tensors, and a launch runs nothing."""
    import triton
    from triton.backends.compiler import GPUTarget

    is_amd = architecture.startswith("gfx")
    target = GPUTarget("hip", architecture, 64) if is_amd else GPUTarget("cuda", int(architecture[3:]), 32)
    driver = mock.Mock(
        get_current_target=lambda: target, get_current_device=lambda: architecture, get_current_stream=lambda _: 0
    )
    record = Record()

    def launcher(kernel, grid):
        def launch(*args, **kwargs):
            record.launches.append(kernel.__name__)
            if compile:
                record.compiled.append(kernel.run(*args, grid=grid, warmup=True, **kwargs))

        return launch

    assert not (compile and gpu.interpreted()), "compile in `in_compiling_process`"
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.runtime.jit.KernelInterface, "__getitem__", launcher),
        mock.patch.object(gpu, "STAND_IN", architecture),
        mock.patch.object(gpu, "reaches", lambda device: device.type == "meta"),
        record,
    ):
        yield record


def oldest_triton():
    folder = Path(__file__).parents[2] / ".pytest_cache" / f"triton-{OLDEST_TRITON}"
    if not (folder / "triton").is_dir():
        options = ["--quiet", "--no-deps", "--no-compile", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, f"triton=={OLDEST_TRITON}"], check=True)
    return folder


def in_compiling_process(function, *args, triton_folder=None):
    """`function(*args)`, for a top-level function of a module under tests/. Arguments and result travel as JSON."""
    root = Path(__file__).parents[2]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [triton_folder, root])))
    script = (
        f"import json, sys; from {function.__module__} import {function.__name__} as function; "
        "print(json.dumps(function(*json.load(sys.stdin))))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=json.dumps(args).encode(), env=environment)
    return json.loads(printed.splitlines()[-1])
