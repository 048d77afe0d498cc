"""A pretend `npu` device: its tensors report npu:0 and compute on the CPU. Process-wide, so for subprocesses only."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
# The operators that real devices also let mix with CPU tensors.
_MAY_MIX = {aten.copy_, aten.index, aten.index_put_, aten._has_compatible_shallow_copy_type}


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device="npu:0"
        )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"NpuTensor({self.host})"

    def tolist(self):
        return self.host.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


def _is_npu(device):
    return device is not None and torch.device(device).type == "npu"


def _dispatch(func, args, kwargs):
    if func.namespace == "mindsd_kit":  # Our operators must see the device, as they would a real one.
        with _Factories():
            return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    wrappers = {id(x.host): x for x in tensors if isinstance(x, NpuTensor)}
    left_behind = [x for x in tensors if not isinstance(x, NpuTensor) and (x.ndim or func.namespace == "npu")]
    if left_behind and (wrappers or func.namespace == "npu") and func.overloadpacket not in _MAY_MIX:
        raise RuntimeError(f"{func} was given a tensor that is not on the NPU")
    on_npu = _is_npu(kwargs["device"]) if kwargs.get("device") else bool(wrappers)
    if not wrappers and not on_npu:
        return func(*args, **kwargs)

    host_args, host_kwargs = tree_map(lambda x: x.host if isinstance(x, NpuTensor) else x, (args, kwargs))
    if _is_npu(kwargs.get("device")):
        host_kwargs["device"] = torch.device("cpu")
    result = func(*host_args, **host_kwargs)
    if not on_npu or (func.overloadpacket is aten.copy_ and not isinstance(args[0], NpuTensor)):
        return result

    def wrap(x):
        if not isinstance(x, torch.Tensor):
            return x
        same = wrappers.get(id(x))
        return same if same is not None and same.shape == x.shape and same.stride() == x.stride() else NpuTensor(x)

    return tree_map(wrap, result)


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """`torch.tensor` and `Module.to` bypass the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and _is_npu(kwargs.get("device")):
            return func(*args, **{**kwargs, "device": None}).to("npu")
        return func(*args, **kwargs)


def install():
    _setup_privateuseone_for_python_backend("npu")
    torch.npu.get_rng_state = lambda device: torch.get_rng_state()  # Its random numbers are the CPU's.
    torch.npu.set_rng_state = lambda state, device: torch.set_rng_state(state)
    torch.npu.empty_cache = lambda: None
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    _Factories().__enter__()
    _Constructors().__enter__()
