"""`cache: {method: first_block}`: skip the other blocks while the first one's residual hardly changes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from mindsd_kit.cache.tensors import distance, magnitude
from mindsd_kit.patching import block_stack
from mindsd_kit.patching.block_stack import Cut
from mindsd_kit.patching.context import Pass, State
from mindsd_kit.patching.features.cache import Call, StepCache
from mindsd_kit.sparse.schedule import Step


class _Kept(NamedTuple):
    """From a guidance branch's last computed pass."""

    first: torch.Tensor
    others: list[torch.Tensor]
    has_base: bool
    seen: int  # the last step at which the branch ran at all


class _Residuals(State):
    """Of whichever model ran last."""

    def __init__(self) -> None:
        self.branches: dict[tuple[StepCache, Hashable], _Kept] = {}
        self.traced: set[StepCache] = set()  # those whose model is one compiled graph

    def release(self) -> None:
        self.branches = {}


class FirstBlockCache(StepCache):
    method = "first_block"

    def obstacle(self, pipeline: object, model: Any) -> str | None:
        if block_stack.find(model, self.patched.family) is None:
            return f"first_block does not support {type(model).__name__}, though `method: replay` does"
        return super().obstacle(pipeline, model)

    def install(self, model: Any) -> None:
        if stack := block_stack.find(model, self.patched.family):
            block_stack.install(stack)

    def remove(self, model: Any) -> None:
        block_stack.remove(model)

    def cached(self, current: Pass, step: Step, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        state, sizes = current.generation.state(_Residuals), [(x.shape, x.dtype) for x in current.inputs.values()]
        key, branches = (self, (current.branch, *(size for size in sizes if len(size[0]) > 1))), state.branches
        for stale in [each for each in branches if each[0] is not self or branches[each].seen < step.number - 1]:
            del branches[stale]
        kept, (first, last), cut = branches.pop(key, None), self.protected(step), Cut()
        if kept is None or not first <= step.number < step.total - max(last, 1):
            output = cut.run(call, args, kwargs)
        elif self in state.traced:
            # A whole-model graph cannot stop to decide. So it is run short, and again in full if that will not do.
            output = cut.skip(kept.others, kept.has_base).run(call, args, kwargs)
            if not self._is_close(cut, kept):
                cut = Cut()
                output = cut.run(call, args, kwargs)
        else:
            cut.decide = lambda: self._is_close(cut, kept) and cut.skip(kept.others, kept.has_base)
            output = cut.run(call, args, kwargs)

        if cut.was_traced:
            state.traced.add(self)
        was_cut = cut.given is not None
        current.generation.engine.count_cached(was_cut, was_cut * (self.patched.layer_count - 1))
        if kept is not None and was_cut:
            branches[key] = kept._replace(seen=step.number)
        elif not cut.found or cut.first_residual is None:
            self.disable(current, f"{type(current.model).__name__} does not loop over its lists of blocks")
        elif step.number + 1 < step.total:  # The VAE needs the memory, and nothing tells that a user's loop is over.
            branches[key] = _Kept(cut.first_residual, cut.found, cut.has_base, step.number)
        return output

    def _is_close(self, cut: Cut, kept: _Kept) -> bool:
        assert cut.first_residual is not None
        sums = torch.stack([distance(cut.first_residual, kept.first), magnitude(kept.first)])
        change, size = self.patched.agree(sums).tolist()
        return change <= self.cache.threshold * size
