"""Runs a transformer with only its first block, whatever its family. The `first_block` cache needs it.

Each one embeds its input, loops over some lists of blocks, and ends in a head. So the lists are made to end early,
and the residual is added where the head begins. Whatever a loop adds between blocks, such as a ControlNet's hints, is
then part of the residual. The blocks themselves are not touched, and keep their hooks and their compiled code.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from mindsd_kit import subclass
from mindsd_kit.cache.tensors import distance, tensors_in
from mindsd_kit.models import Family, find_modules
from mindsd_kit.patching import context

_HEADS = ("norm_final", "norm_out", "final_layer", "all_final_layer", "out_layer")  # the first that a model has
_SIDE_LISTS = ("vace", "refiner")  # They run before the main list, and feed it.


class Stack(NamedTuple):
    lists: list[torch.nn.ModuleList]  # The image tokens meet the first before the others.
    heads: list[torch.nn.Module]


def find(model: torch.nn.Module, family: Family) -> Stack | None:
    """None for a model of another build, such as a UNet."""
    children = dict(model.named_children())
    lists = _outermost_lists(model)
    owners = {module: name for name, blocks in lists.items() for module in blocks.modules()}
    names = list(dict.fromkeys(owners[each] for each in find_modules(model, family.self_attention) if each in owners))
    names = [name for name in names if not any(word in name for word in _SIDE_LISTS)]
    head = next((name for name in _HEADS if name in children), None)
    if not names or head is None:
        return None
    heads = [children[name] for name in (head, f"audio_{head}") if name in children]
    if isinstance(heads[0], torch.nn.ModuleDict):  # one for each patch size
        heads = list(heads[0].values())
    return Stack([lists[name] for name in (*names, *family.feeders) if name in lists], heads)


def _outermost_lists(owner: torch.nn.Module) -> dict[str, torch.nn.ModuleList]:
    found = {}
    for name, child in owner.named_children():
        if isinstance(child, torch.nn.ModuleList):
            found[name] = child
        elif isinstance(child, torch.nn.ModuleDict):  # FLUX 3 has a list for each kind of token.
            found |= {f"{name}.{key}": blocks for key, blocks in _outermost_lists(child).items()}
    return found


def install(stack: Stack) -> None:
    for number, blocks in enumerate(stack.lists):
        vars(blocks)["_mindsd_cut"] = number
        subclass.apply(blocks, _list_methods)
    for head in stack.heads:
        vars(head)["_mindsd_cut"] = 0
        subclass.apply(head, _head_methods)


def remove(model: torch.nn.Module) -> None:
    for module in model.modules():
        if vars(module).pop("_mindsd_cut", None) is not None:
            subclass.undo(module, _list_methods)
            subclass.undo(module, _head_methods)


class Cut:
    """What happens to the blocks in one pass. torch.compile can trace all of it but `decide`.

    Attributes:
        given: the residuals that stand in for the other blocks, one for each head. None runs them.
        has_base: the first residual is relative to the state where the cut begins. Not so if the head gets other
            tokens than the first block did; then the head's whole input is kept.
        decide: called after the first block. It may `skip`.
        found: the residuals, if the blocks ran.
        first_residual: what the first block added.
    """

    def __init__(self) -> None:
        self.given: list[torch.Tensor] | None = None
        self.has_base = self.was_traced = False
        self.decide: Callable[[], object] | None = None
        self.found: list[torch.Tensor] = []
        self.first_residual: torch.Tensor | None = None
        self._base: torch.Tensor | None = None
        self._heads = 0
        ranks = current.ranks if (current := context.get().current) else None
        self._rank: int = 0 if ranks is None else ranks.rank
        self._ranks: int = 1 if ranks is None else ranks.size

    def skip(self, residuals: list[torch.Tensor], has_base: bool) -> "Cut":
        self.given, self.has_base = residuals, has_base
        return self

    def run(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _in_this_thread(self):
            output = call(*args, **kwargs)
        if self.was_traced:  # A CUDA graph writes over its outputs when it runs again.
            self.found = [x.clone() for x in self.found]
            self.first_residual = None if self.first_residual is None else self.first_residual.clone()
        self._base = self.decide = None
        return output

    def through(self, blocks: list[Any], is_first_list: bool) -> Iterator[Any]:
        if not is_first_list:
            return iter(blocks if self.given is None else [])
        first = _Watched(blocks[0], self)
        self.was_traced = torch.compiler.is_compiling()
        if self.was_traced or self.decide is None:
            return iter([first, *(blocks[1:] if self.given is None else [])])
        return self._deciding(first, blocks[1:], self.decide)

    def _deciding(self, first: Any, others: list[Any], decide: Callable[[], object]) -> Iterator[Any]:
        yield first
        decide()
        if self.given is None:
            yield from others

    def after_first_block(self, before: torch.Tensor, output: Any) -> None:
        outputs = [x for x in tensors_in(output) if self._like(before, x) is not None] or tensors_in(output)[:1]
        self._base, start = outputs[0], self._like(before, outputs[0])
        if start is not None and len(outputs) > 1:  # There are as many text as image tokens. The latter moved less.
            is_second = distance(outputs[1], start) < distance(outputs[0], start)
            self._base = torch.where(is_second, outputs[1], outputs[0])
        self.first_residual = self._base if start is None else self._base - start

    def at_head(self, state: torch.Tensor) -> torch.Tensor:
        number, self._heads = self._heads, self._heads + 1
        if self.given is not None:
            residual, base = self.given[number], self._base if number == 0 and self.has_base else None
            return (residual if base is None else base + residual).to(state.dtype)
        if self._base is not None:
            base = self._like(self._base, state) if number == 0 else None
            self.has_base = self.has_base or base is not None
            # Some heads work in float32, which would double the memory.
            residual = (state if base is None else state - base).to(self._base.dtype, copy=base is None)
            self.found.append(residual)
        return state

    def _like(self, x: torch.Tensor, other: torch.Tensor) -> torch.Tensor | None:
        """`x` with the tokens of `other`. Some models are split among the ranks only inside their first block."""
        if x.shape != other.shape and self._ranks > 1 and x.ndim == 3:
            x = x.tensor_split(self._ranks, dim=1)[self._rank]
        return x if x.shape == other.shape else None


class _Watched:
    """Stands in for the first block in the model's loop."""

    def __init__(self, block: Any, cut: Cut) -> None:
        self._block, self._cut = block, cut

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self._block(*args, **kwargs)
        before = kwargs["hidden_states"] if "hidden_states" in kwargs else tensors_in((args, kwargs))[0]
        self._cut.after_first_block(before, output)
        return output


class _OfThread(threading.local):  # Dynamo cannot read a ContextVar.
    def __init__(self) -> None:
        self.cut: Cut | None = None


_thread = _OfThread()


@contextlib.contextmanager
def _in_this_thread(cut: Cut) -> Iterator[None]:
    outer, _thread.cut = _thread.cut, cut
    try:
        yield
    finally:
        _thread.cut = outer


def _list_methods(base: Any) -> dict[str, Any]:
    inherited = base.__iter__

    def __iter__(self: Any) -> Iterator[Any]:
        cut, number = _thread.cut, getattr(self, "_mindsd_cut", None)
        return inherited(self) if cut is None or number is None else cut.through(list(inherited(self)), number == 0)

    return {"__iter__": __iter__}


def _head_methods(base: Any) -> dict[str, Any]:
    inherited = base.__call__

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (cut := _thread.cut) is not None and args and hasattr(self, "_mindsd_cut"):
            args = (cut.at_head(args[0]), *args[1:])
        return inherited(self, *args, **kwargs)

    return {"__call__": __call__}
