"""Sparse self-attention. Every patch has it, since it also counts the dense calls."""

from typing import Any

from mindsd_kit.errors import UnsupportedModelError
from mindsd_kit.patching import sdpa_hook
from mindsd_kit.patching.context import Pass
from mindsd_kit.patching.patched_model import Feature, PatchedModel
from mindsd_kit.sparse import schedule


class SparseSelfAttention(Feature):
    def check(self, target: object, model: Any, present: PatchedModel | None) -> None:
        if not self.patched.layer_count:
            raise UnsupportedModelError(
                f"no module of {type(model).__name__} is named like {list(self.patched.family.self_attention)}; "
                "compare with model.named_modules()"
            )

    def install(self, model: Any) -> None:
        sdpa_hook.install(model, self.patched)

    def remove(self, model: Any) -> None:
        sdpa_hook.remove(model)

    def begin_pass(self, current: Pass) -> None:
        if current.step is None and schedule.uses_steps(self.config):
            current.generation.cannot(schedule.UNKNOWN_STEP)
