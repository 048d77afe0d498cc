"""What every feature has."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mindsd_kit.config import Config
from mindsd_kit.patching.passes import Generation, Pass
from mindsd_kit.sparse.report import Report
from mindsd_kit.sparse.warmup import Shape

if TYPE_CHECKING:
    from mindsd_kit.patching.patched_model import PatchedModel


class Feature:
    """One thing that a patch does to one model.

    It keeps no reference to the model or its modules, not even in a closure, so that a patched model can be
    deep-copied, and is freed as soon as it is dropped. What it needs there, it leaves in `vars(module)`.
    """

    def __init__(self, patched: "PatchedModel") -> None:
        self.patched, self.config = patched, patched.config

    @classmethod
    def wanted(cls, config: Config) -> bool:
        return True

    def check(self, target: object, model: Any, present: "PatchedModel | None") -> None:
        """Raise unless it can be installed. Nothing has changed yet, and the `present` patch is about to go."""

    def install(self, model: Any) -> None:
        pass

    def remove(self, model: Any) -> None:
        """It is also called after an `install` that failed halfway."""

    def warm_up(self, model: Any, shape: Shape) -> None:
        """Check its own kernels for such calls now."""

    def begin_pass(self, current: Pass) -> None:
        """Before each forward pass, in plain Python. It may read from the device."""

    def around(self, current: Pass, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model's output. `call` runs the later features, then the model. Skipped when `current.traced`."""
        return call(*args, **kwargs)

    def end_pass(self, current: Pass) -> None:
        """After each pass that was not traced and did not fail, for the later features first."""

    def report(self, generation: Generation, report: Report) -> Report:
        """Called once for each patched model. Equal notes are merged afterwards."""
        return report
