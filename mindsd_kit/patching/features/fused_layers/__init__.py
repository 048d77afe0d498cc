"""On Ascend, the blocks' norms and RoPE run on fused operators. The blocks' own code stays as it is."""

import dataclasses
import sys
from typing import Any

from mindsd_kit import subclass
from mindsd_kit.config import Config
from mindsd_kit.patching.context import Generation
from mindsd_kit.patching.features.fused_layers import norms, rotary
from mindsd_kit.patching.features.fused_layers.swap import MARK, Uses
from mindsd_kit.patching.patched_model import Feature
from mindsd_kit.sparse.engine import Engine
from mindsd_kit.sparse.report import Report
from mindsd_kit.sparse.warmup import Shape, autocast_dtype

_SWAPS = (norms.RMS, norms.MODULATED, rotary.ROTARY)


class FusedLayers(Feature):
    """It is idle off the NPU, so the model may move there after the patch."""

    @classmethod
    def wanted(cls, config: Config) -> bool:
        return "torch_npu" in sys.modules and config.backend in ("auto", "npu")

    def install(self, model: Any) -> None:
        for swap in _SWAPS:
            for module in swap.find(model):
                vars(module)[MARK] = self.patched
                subclass.apply(module, swap.methods)

    def remove(self, model: Any) -> None:
        for module in model.modules():
            if vars(module).pop(MARK, None):
                for swap in _SWAPS:
                    subclass.undo(module, swap.methods)

    def warm_up(self, model: Any, shape: Shape) -> None:
        if shape.device.type == "npu":
            like = {"dtype": autocast_dtype(shape.dtype, shape.device), "device": shape.device}
            engine = Engine(self.config)  # It raises under `strict`, and leaves the report alone.
            for swap in _SWAPS:
                for module in swap.find(model):
                    swap.warm_up(module, like, shape.head_size, engine.note_fallback)

    def report(self, generation: Generation, report: Report) -> Report:
        used = [(swap.name, len(generation.state(Uses, (self.patched, swap.name)).modules)) for swap in _SWAPS]
        if not (swapped := ", ".join(f"{name} in {count} modules" for name, count in used if count)):
            return report
        return dataclasses.replace(report, notes=(*report.notes, f"fused operators in {self.patched.name}: {swapped}"))
