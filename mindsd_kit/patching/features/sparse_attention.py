"""Sparse self-attention. Every patch has it, since it also counts the dense calls."""

from typing import Any

from mindsd_kit.config import Config
from mindsd_kit.errors import UnsupportedModelError
from mindsd_kit.patching import sdpa_hook
from mindsd_kit.patching.context import Pass
from mindsd_kit.patching.patched_model import Feature, PatchedModel
from mindsd_kit.sparse import schedule


def asks_for_sparse_attention(config: Config) -> bool:
    return config.method != "dense" or any(rule.method not in (None, "dense") for rule in config.rules)


def why_dense(model: object, patched: PatchedModel) -> str | None:
    """For a denoiser of no known family."""
    if patched.layer_count or not asks_for_sparse_attention(patched.config):
        return None
    return (
        f"attention stays dense, because {type(model).__name__} is of no known family. To add one with "
        "register_family, call patch(pipe) without a config: its error has a draft"
    )


class SparseSelfAttention(Feature):
    def check(self, target: object, model: Any, present: PatchedModel | None) -> None:
        if self.patched.family.self_attention and not self.patched.layer_count:
            raise UnsupportedModelError(
                f"no module of {type(model).__name__} is named like {list(self.patched.family.self_attention)}; "
                "compare with model.named_modules()"
            )

    def install(self, model: Any) -> None:
        sdpa_hook.install(model, self.patched)

    def remove(self, model: Any) -> None:
        sdpa_hook.remove(model)

    def begin_pass(self, current: Pass) -> None:
        if not current.traced and (problem := why_dense(current.model, self.patched)):
            current.generation.cannot(problem)
        if current.step is None and schedule.uses_steps(self.config):
            current.generation.cannot(schedule.UNKNOWN_STEP)
