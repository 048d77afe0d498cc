"""`cache: {method: first_block}`: skip the other blocks while the first one's residual hardly changes."""

from typing import Any, NamedTuple

import torch

from mindsd_kit.cache.placement import distance, magnitude
from mindsd_kit.patching.block_stack import Cut
from mindsd_kit.patching.context import Pass
from mindsd_kit.patching.features.cache import CacheState, Call, StepCache, branch_of


class _Kept(NamedTuple):
    """From a branch's last computed pass."""

    first: torch.Tensor
    others: list[torch.Tensor]
    has_base: bool
    seen: int  # the last step at which the branch ran at all


class FirstBlockCache(StepCache):
    method, after_first = "first_block", True

    def cached(self, current: Pass, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step, key = current.step, (self, branch_of(current))
        assert step is not None
        branches = self.state(current, dict)
        for stale in [each for each in branches if each[0] is not self or branches[each].seen < step.number - 1]:
            del branches[stale]
        kept, (first, last) = branches.pop(key, None), self.protected(step)
        cut = Cut(current.model, after_first=True)
        if kept is None or not first <= step.number < step.total - last:
            output = cut.run(call, args, kwargs)
        elif (self, "traced") in current.generation.state(CacheState).records:
            # A whole-model graph cannot stop to decide. So it is run short, and again in full if that will not do.
            output = cut.skip(kept.others, kept.has_base).run(call, args, kwargs)
            if not self._is_close(cut, kept):
                cut = Cut(current.model, after_first=True)
                output = cut.run(call, args, kwargs)
        else:
            cut.decide = lambda: self._is_close(cut, kept) and cut.skip(kept.others, kept.has_base)
            output = cut.run(call, args, kwargs)

        if cut.was_traced:
            current.generation.state(CacheState).records[self, "traced"] = True
        self.count(current, was_skipped=cut.given is not None)
        if cut.given is not None:
            branches[key] = kept._replace(seen=step.number)
        elif self.was_cut(current, cut) and cut.first_residual is not None:
            branches[key] = _Kept(cut.first_residual, cut.found, cut.has_base, step.number)
        if step.number + 1 == step.total:  # The VAE needs the memory, and nothing tells that a user's loop is over.
            branches.pop(key, None)
        return output

    def _is_close(self, cut: Cut, kept: _Kept) -> bool:
        assert cut.first_residual is not None
        sums = torch.stack([distance(cut.first_residual, kept.first), magnitude(kept.first)])
        change, size = self.patched.agree(sums).tolist()
        return change <= self.cache.threshold * size
