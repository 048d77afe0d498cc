"""Carries out a plan, in the `__call__` of the modules that it names, and so outside their compiled code and hooks."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from mindsd_kit import subclass
from mindsd_kit.errors import ArgumentError
from mindsd_kit.parallel.groups import Group
from mindsd_kit.parallel.plans import COUNT, GATHER, Action, Shard, ShardingPlan

_MARK = "_mindsd_split"


class Splitter:
    """One model's division of the tokens.

    Attributes:
        is_active: a pass is being split. At other times the model's modules are as they were.
        visual_tokens: the length of the image or video in that pass.
        text_tokens: the same for the text, or 0 if every rank has all of it.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.is_active = False
        self.visual_tokens = self.text_tokens = 0

    def on_arguments(
        self, actions: Mapping[str, Action], names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def acted(name: str, value: Any) -> Any:
            return self.act(actions[name], value) if name in actions else value

        positional = (*map(acted, names, args), *args[len(names) :])
        return positional, {name: acted(name, value) for name, value in kwargs.items()}

    def act(self, action: Action, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(self.act(action, x) for x in value)
        if action == COUNT and value is not None:
            shares = self.group.shares(self.visual_tokens)
            return min(max(value - sum(shares[: self.group.rank]), 0), shares[self.group.rank])
        if not isinstance(value, torch.Tensor):
            return value
        if action == GATHER:
            return self._gather(value)
        assert isinstance(action, Shard)
        return self._share(value, action)

    def _share(self, x: torch.Tensor, shard: Shard) -> torch.Tensor:
        length, ranks = x.shape[shard.axis] if x.ndim > shard.axis else 1, self.group.size
        if length == 1 or (shard.is_text and length < ranks) or shard.ndim not in (None, x.ndim):
            return x
        if shard.by_length and length != self.visual_tokens:
            return x
        if length < ranks:
            raise ArgumentError(f"ulysses: {ranks} ranks cannot share {length} tokens; ask for a larger size")
        setattr(self, "text_tokens" if shard.is_text else "visual_tokens", length)
        # A copy, so that compiled blocks see the same strides in every layer.
        return x.tensor_split(ranks, shard.axis)[self.group.rank].clone(memory_format=torch.contiguous_format)

    def _gather(self, x: torch.Tensor) -> torch.Tensor:
        lengths = self.group.gather_objects(x.shape[1])  # On a cached step, nothing may have been split yet.
        parts = self.group.gather(F.pad(x, (0, 0, 0, max(lengths) - x.shape[1])))  # gloo needs equal lengths
        return torch.cat([part[:, :length] for part, length in zip(parts, lengths, strict=True)], dim=1)


class _Mark(NamedTuple):
    splitter: Splitter
    names: tuple[str, ...]
    inputs: dict[str, Action]
    output: Action | None
    first_only: bool


def install(model: torch.nn.Module, plan: ShardingPlan, splitter: Splitter) -> None:
    """All but the model's own arguments, which the caller passes through `on_arguments`."""
    for path in filter(None, dict.fromkeys([*plan.inputs, *plan.outputs])):
        for module in _modules(model, path):
            names = tuple(inspect.signature(type(module).forward).parameters)[1:]
            mark = vars(module).get(_MARK, _Mark(splitter, names, {}, None, False))
            inputs = {name: action for name, action in plan.inputs.get(path, {}).items() if name in names}
            mark = mark._replace(inputs={**mark.inputs, **inputs})
            if path in plan.outputs:
                mark = mark._replace(output=plan.outputs[path], first_only=path in plan.first_only)
            if mark.inputs or mark.output is not None:
                vars(module)[_MARK] = mark
                subclass.apply(module, _methods)
    for blocks in model.children():  # A block of a class of its own would be compiled apart from the others.
        if isinstance(blocks, torch.nn.ModuleList) and any(_MARK in vars(block) for block in blocks):
            for block in blocks:
                vars(block).setdefault(_MARK, _Mark(splitter, (), {}, None, False))
                subclass.apply(block, _methods)


def remove(model: torch.nn.Module) -> None:
    for module in model.modules():
        if vars(module).pop(_MARK, None):
            subclass.undo(module, _methods)


def is_in_place(model: torch.nn.Module, plan: ShardingPlan) -> bool:
    """Loading or unloading a LoRA replaces linear layers."""
    return all(_MARK in vars(module) for path in plan.outputs for module in _modules(model, path))


def _modules(model: torch.nn.Module, path: str) -> list[Any]:
    """Raises AttributeError or IndexError if the model has no such module."""
    found: list[Any] = [model]
    for part in path.split("."):
        if part == "*":
            found = [child for module in found for child in module.children()]
        else:
            found = [module[int(part)] if part.lstrip("-").isdigit() else getattr(module, part) for module in found]
    return found


@torch.compiler.disable
def _before(mark: _Mark, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return mark.splitter.on_arguments(mark.inputs, mark.names, args, kwargs)


@torch.compiler.disable
def _after(mark: _Mark, output: Any) -> Any:
    assert mark.output is not None
    if mark.first_only:
        return mark.splitter.act(mark.output, output[0]), *output[1:]
    return mark.splitter.act(mark.output, output)


def _methods(base: Any) -> dict[str, Any]:
    inherited = base.__call__

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        mark = self.__dict__.get(_MARK)
        if mark is None or not mark.splitter.is_active:
            return inherited(self, *args, **kwargs)
        if mark.inputs:
            args, kwargs = _before(mark, args, kwargs)
        output = inherited(self, *args, **kwargs)
        return output if mark.output is None else _after(mark, output)

    return {"__call__": __call__}
