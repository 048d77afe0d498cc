"""What a pipeline's call takes, and pipelines that share their components."""

import inspect
from typing import Any, NamedTuple, Self


class Parameters(NamedTuple):
    """What a pipeline's call takes."""

    named: dict[str, inspect.Parameter]
    takes_any: bool
    is_stock: bool  # written by diffusers

    @classmethod
    def of(cls, pipeline: Any) -> Self:
        """Of a pipeline or its class. A subclass's **kwargs go to its parent, and a modular one's to its blocks."""
        if is_modular(pipeline):
            inputs = (given for given in pipeline.blocks.inputs if given.name)
            return cls({given.name: _parameter(given) for given in inputs}, False, True)
        pipeline_class = pipeline if isinstance(pipeline, type) else type(pipeline)
        named: dict[str, inspect.Parameter] = {}
        takes_any = False
        for base in (base for base in pipeline_class.__mro__ if "__call__" in vars(base)):
            _, *own = inspect.signature(base.__call__).parameters.values()
            named = {p.name: p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} | named
            # diffusers' own **kwargs swallow what they do not know.
            takes_any = any(p.kind is p.VAR_KEYWORD for p in own) and not base.__module__.startswith("diffusers.")
            if not takes_any:
                break
        return cls(named, takes_any, pipeline_class.__module__.startswith("diffusers."))

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.named


def is_modular(pipeline: Any) -> bool:
    return hasattr(type(pipeline), "default_call_parameters")


def sibling(pipeline_class: type, pipeline: Any) -> Any:
    """Unlike `from_pipe`, this never casts the components that the two share."""
    available = {**pipeline.config, **pipeline.components}
    taken = inspect.signature(pipeline_class).parameters
    made = pipeline_class(**{name: value for name, value in available.items() if name in taken})
    made.set_progress_bar_config(disable=True)  # Only a batch or a service has several.
    return made


def _parameter(given: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(given.name, kind, default=given.default, annotation=given.type_hint or Any)
