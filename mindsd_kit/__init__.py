"""Training-free sparse attention for diffusers pipelines: `mindsd_kit.patch(pipe)`."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from mindsd_kit.errors import MindsdError

if TYPE_CHECKING:
    from mindsd_kit import compat, layers
    from mindsd_kit.config import Config, load_config
    from mindsd_kit.evaluate.compare.comparing import compare
    from mindsd_kit.evaluate.tune.tuning import tune
    from mindsd_kit.generation.session import Session
    from mindsd_kit.layers.attention_module import SparseAttention
    from mindsd_kit.loading.memory.api import place
    from mindsd_kit.patching import patch, unpatch
    from mindsd_kit.quantization import quantize
    from mindsd_kit.sparse.report import Report

__version__ = "0.2.0"
__all__ = [
    "Config",
    "MindsdError",
    "Report",
    "Session",
    "SparseAttention",
    "compare",
    "compat",
    "layers",
    "load_config",
    "patch",
    "place",
    "quantize",
    "tune",
    "unpatch",
]

# Imported on first use, so that `mindsd --help` does not wait for torch.
_HOMES = {
    "Config": "config",
    "load_config": "config",
    "Report": "sparse.report",
    "Session": "generation.session",
    "SparseAttention": "layers.attention_module",
    "patch": "patching",
    "place": "loading.memory.api",
    "quantize": "quantization",
    "unpatch": "patching",
    "compare": "evaluate.compare.comparing",
    "tune": "evaluate.tune.tuning",
}

if "torch" in sys.modules:  # Then it costs little to register `torch.ops.mindsd_kit` at once.
    import_module("mindsd_kit.layers")


def __getattr__(name: str) -> object:
    if name in ("compat", "layers"):
        return import_module(f"mindsd_kit.{name}")
    if name in _HOMES:
        return getattr(import_module(f"mindsd_kit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'mindsd_kit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
