"""The `compile` key: diffusers' regional compilation, which compiles one block of each kind and reuses it."""

import dataclasses
from typing import Any

from mindsd_kit.config import Config
from mindsd_kit.errors import ConfigError
from mindsd_kit.patching import upstream
from mindsd_kit.patching.blocks import blocks_of
from mindsd_kit.patching.context import Generation, Pass
from mindsd_kit.patching.patched_model import Feature, PatchedModel
from mindsd_kit.sparse.report import Report

_MARK = "_mindsd_compiled"  # the identity of our compiled call, so that a later one of the user's is left alone


class Compilation(Feature):
    _compiled = _model_identity = 0

    @classmethod
    def wanted(cls, config: Config) -> bool:
        return config.compile

    def check(self, target: object, model: Any, present: PatchedModel | None) -> None:
        if not blocks_of(model, self.patched.family):
            raise ConfigError(f"compile: {type(model).__name__} has no blocks around its attention; write false")

    def install(self, model: Any) -> None:
        """As `compile_repeated_blocks` does. Blocks that the user has compiled keep their settings."""
        blocks = [block for block in blocks_of(model, self.patched.family) if upstream.compiled_call(block) is None]
        for block in blocks:
            block.compile(dynamic=True)  # Otherwise the second prompt length or size would compile again.
            vars(block)[_MARK] = id(upstream.compiled_call(block))
        self._compiled, self._model_identity = len(blocks), id(model)

    def remove(self, model: Any) -> None:
        for module in model.modules():
            if vars(module).pop(_MARK, None) == id(upstream.compiled_call(module)):
                upstream.set_compiled_call(module, None)

    def begin_pass(self, current: Pass) -> None:
        if not current.traced and id(current.model) != self._model_identity:  # A deep copy loses compiled calls.
            self.install(current.model)

    def report(self, generation: Generation, report: Report) -> Report:
        done = f"has {self._compiled} compiled blocks" if self._compiled else "was already compiled, and is left so"
        return dataclasses.replace(report, notes=(*report.notes, f"{self.patched.name} {done}"))
