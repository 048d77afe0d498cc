"""The package's errors. Each is also the built-in type that a caller would catch."""

import contextlib
import difflib
import reprlib
from collections.abc import Iterable, Iterator


class MindsdError(Exception):
    """Base of every error that mindsd-kit raises on purpose."""


class ArgumentError(MindsdError, ValueError):
    """An argument has a value that cannot be honoured."""


class ArgumentTypeError(MindsdError, TypeError):
    """An argument has the wrong type."""


class OperatorError(ArgumentError, RuntimeError):
    """A bad argument to an operator whose vendor raises RuntimeError for it."""


class ConfigError(MindsdError, ValueError):
    """A config is unreadable or invalid."""


class BackendError(MindsdError, RuntimeError):
    """A back end that was asked for by name cannot run the call."""


class BackendLimitError(BackendError):
    """The call lies outside the back end's stated limits."""


class FallbackError(MindsdError, RuntimeError):
    """With `strict: true`, a call would have fallen back to a slower path."""


class OutOfMemoryError(MindsdError, RuntimeError):
    """A request is sound, but too large for the device."""


class BusyError(MindsdError, RuntimeError):
    """A pipeline or session was called while an earlier call was still running."""


class UnsupportedModelError(MindsdError, TypeError):
    """The object is not a model that can be patched."""


@contextlib.contextmanager
def as_runtime_errors() -> Iterator[None]:
    """Make argument errors catchable as RuntimeError too. Also a decorator."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise OperatorError(str(error)) from None


def brief(value: object) -> str:
    """A repr that stays short whatever the size of the value."""
    printer = reprlib.Repr()
    printer.maxstring = printer.maxother = 80
    printer.maxlevel = 3
    try:
        return printer.repr(value)
    except ValueError:  # Python refuses to print integers of thousands of digits.
        return "a huge number"


def suggest(name: object, choices: Iterable[str]) -> str:
    """The fix for a wrong name: the valid one that it is a slip for, if there is one, then all of them."""
    valid, wrong = list(choices), str(name)[:80].lower()
    # A word more or less is another meaning: `last_image` is no slip for `image`.
    alike = {choice.lower(): choice for choice in valid if abs(len(choice) - len(wrong)) <= 2}
    nearest = difflib.get_close_matches(wrong, alike, n=1, cutoff=0.75)
    hint = f"did you mean {alike[nearest[0]]!r}? " if nearest else ""
    return f"{hint}Choose from: {', '.join(valid)}"
