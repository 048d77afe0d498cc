"""Records what a loop does with the model's outputs on their way to the scheduler, so that it can be done again.

Every pipeline has its own guidance, slicing, rescaling and casts there. Rather than know them all, we hand it outputs
that note each torch function they meet.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mindsd_kit.cache.nested import map_nested, tensors_in

MAX_OPERATIONS = 10_000  # A loop that never calls its scheduler would go on into the decoder.
RANDOM = frozenset(
    ("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "normal", "normal_", "uniform_")
)

# From a replay's latents and those of the first time round, to the model's output.
Redo = Callable[[torch.Tensor, torch.Tensor], Any]


class _Slot(NamedTuple):
    number: int


class _Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    is_pass: bool = False


class Taped(torch.Tensor):
    """A tensor that depends on a model's output. Once its tape is closed, its results are plain tensors."""

    plain: torch.Tensor
    tape: "Tape"
    slot: _Slot

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        arguments = (args, kwargs or {})
        bare_args, bare_kwargs = untaped(arguments)
        result = func(*bare_args, **bare_kwargs)
        tape = next((x.tape for x in tensors_in(arguments) if isinstance(x, Taped) and x.tape.is_open), None)
        return result if tape is None else tape.record(func, arguments, result)


def untaped(value: Any) -> Any:
    return map_nested(lambda x: x.plain, value, Taped)


class Tape:
    """The passes of one timestep, and the arithmetic on their outputs."""

    def __init__(self) -> None:
        self.is_open = True
        self._operations: list[_Operation] = []
        self._slots = 0

    def watch(self, output: Any, redo: Redo) -> Any:
        """A pass's output, to hand to the loop."""
        self._operations.append(_Operation(redo, ((), {}), is_pass=True))
        return map_nested(self._taped, output)

    def record(self, function: Callable[..., Any], arguments: Any, result: Any) -> Any:
        name, (args, kwargs) = getattr(function, "__name__", ""), arguments
        writes = name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__") or (
            name.endswith("_") and not name.endswith("__")
        )
        # Writing into another tensor would be repeated on the one that is already written.
        overwrites = kwargs.get("out") is not None or (writes and not self._holds(args[0]))
        if overwrites or name in RANDOM or len(self._operations) >= MAX_OPERATIONS:
            self.discard()
        elif writes or tensors_in(result):
            self._operations.append(_Operation(function, self._template(arguments)))
            return map_nested(self._taped, result)
        return result

    def close(self, arguments: Any) -> Any:
        """The scheduler's arguments, to give to `run`. None if they do not come from the tape."""
        template = self._template(arguments) if any(map(self._holds, tensors_in(arguments))) else None
        self.is_open = False
        return template

    def discard(self) -> None:
        self.is_open = False
        self._operations.clear()

    def run(self, template: Any, latents: torch.Tensor, earlier: torch.Tensor) -> Any:
        """The scheduler's arguments from redone passes, with `latents` wherever the loop had used `earlier`."""
        values: list[torch.Tensor] = []

        def filled(value: Any) -> Any:
            value = map_nested(lambda x: latents if x is earlier else x, value)
            return map_nested(lambda slot: values[slot.number], value, _Slot)

        for function, arguments, is_pass in self._operations:
            args, kwargs = ((latents, earlier), {}) if is_pass else filled(arguments)
            values += tensors_in(function(*args, **kwargs))
        return filled(template)

    def _holds(self, x: object) -> bool:
        return isinstance(x, Taped) and x.tape is self and self.is_open

    def _template(self, arguments: Any) -> Any:
        return map_nested(lambda x: x.slot if self._holds(x) else x.plain, arguments, Taped)

    def _taped(self, x: torch.Tensor) -> Taped:
        taped = x.as_subclass(Taped)
        taped.plain, taped.tape, taped.slot = x, self, _Slot(self._slots)
        self._slots += 1
        return taped
