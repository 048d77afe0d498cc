"""`--scheduler` and `--flow-shift`: a scheduler in place of the checkpoint's own."""

import ast
import inspect
import textwrap
from collections.abc import Mapping
from typing import Any

import diffusers

from mindsd_kit.errors import ArgumentError, brief, suggest
from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.spec import MAX_FLOW_SHIFT, MIN_FLOW_SHIFT

# The classes of each name. The first that suits the model is taken.
_SHORT_NAMES = {
    "ddim": ("DDIMScheduler", "CogVideoXDDIMScheduler"),
    "ddpm": ("DDPMScheduler",),
    "deis": ("DEISMultistepScheduler",),
    "dpm": ("DPMSolverMultistepScheduler", "CogVideoXDPMScheduler", "EDMDPMSolverMultistepScheduler"),
    "euler": ("EulerDiscreteScheduler", "FlowMatchEulerDiscreteScheduler", "EDMEulerScheduler"),
    "euler_a": ("EulerAncestralDiscreteScheduler",),
    "heun": ("HeunDiscreteScheduler", "FlowMatchHeunDiscreteScheduler"),
    "lcm": ("LCMScheduler", "FlowMatchLCMScheduler"),
    "pndm": ("PNDMScheduler",),
    "unipc": ("UniPCMultistepScheduler",),
}
_SPECIAL_SCHEDULES = {"snr_shift_scale", "sigma_data"}  # the settings that mark CogVideoX's and EDM's


def replacement(checkpoint: Checkpoint, name: str | None, shift: float | None) -> dict[str, Any]:
    """The components that the two flags replace."""
    if name is None and shift is None:
        return {}
    if shift is not None and not MIN_FLOW_SHIFT <= shift <= MAX_FLOW_SHIFT:
        raise ArgumentError(f"--flow-shift {shift:g}: give a number from {MIN_FLOW_SHIFT} to {MAX_FLOW_SHIFT}")
    if checkpoint.component_class("scheduler") is None:
        flag = "--flow-shift" if name is None else "--scheduler"
        raise ArgumentError(f"{flag}: {checkpoint.label} has no scheduler; leave it out")
    own = checkpoint.component_class("scheduler").from_config(checkpoint.config("scheduler"))
    scheduler = own if name is None else _named(name, own, checkpoint)
    return {"scheduler": scheduler if shift is None else _shifted(scheduler, shift)}


def check_kept(pipeline: Any, scheduler: Any, name: str) -> None:
    """Some pipelines convert whatever scheduler they are given."""
    kept = type(getattr(pipeline, "scheduler", scheduler))
    if kept is not type(scheduler):
        raise ArgumentError(f"--scheduler {name}: {type(pipeline).__name__} always uses {kept.__name__}; leave it out")


def _named(name: str, own: Any, checkpoint: Checkpoint) -> Any:
    def problems_of(name: str) -> dict[Any, str | None]:
        return {kind: _problem(kind, own, checkpoint.pipeline_class) for kind in _classes_of(name)}

    problems = problems_of(name)
    kind = next((kind for kind, problem in problems.items() if problem is None), None)
    if kind is None:
        suited = [other for other in _SHORT_NAMES if None in problems_of(other).values()]
        fix = f"choose from: {', '.join(suited)}" if suited else "leave it out"
        problem = max(map(str, problems.values()), key=lambda problem: problem.startswith("its loop"))
        raise ArgumentError(f"--scheduler {name} does not suit {checkpoint.label}, since {problem}; {fix}")
    # DDIM and DDPM clip to the range of pixels unless they are told otherwise, which would ruin latents.
    unclipped = {"clip_sample": False} if "clip_sample" in _arguments(kind).keys() - own.config.keys() else {}
    try:
        return kind.from_config(own.config, **unclipped, **_flow_settings(kind, own))
    except (ValueError, NotImplementedError, ImportError) as error:
        raise ArgumentError(f"--scheduler {name} cannot take this model's schedule ({error}); choose another") from None


def _classes_of(name: str) -> list[Any]:
    key = name.strip().lower().replace("-", "_")
    by_class = {known.lower(): (known,) for known in dir(diffusers) if known.endswith("Scheduler")}
    if (names := (by_class | _SHORT_NAMES).get(key)) is None:
        raise ArgumentError(
            f"--scheduler {brief(name)} is not known; {suggest(key, _SHORT_NAMES)}, or a class name of diffusers"
        )
    return [getattr(diffusers, class_name) for class_name in names]


def _is_flow(scheduler: Any) -> bool:
    return "shift" in _arguments(type(scheduler)) or scheduler.config.get("prediction_type") == "flow_prediction"


def _problem(kind: Any, own: Any, pipeline_class: type) -> str | None:
    """Why the scheduler would fail in this pipeline or, worse, make noise without a word."""
    if kind is type(own):
        return None
    if _is_flow(own) and not {"shift", "use_flow_sigmas"} & _arguments(kind).keys():
        return "that is a flow-matching model"
    if not _is_flow(own) and "shift" in _arguments(kind):
        return "that is no flow-matching model"
    if _SPECIAL_SCHEDULES & (_arguments(kind).keys() ^ _arguments(type(own)).keys()):
        return "the model was trained on another noise schedule"
    if not (calls := _scheduler_calls(pipeline_class)).get("step"):
        return None  # The loop is elsewhere, as in a modular pipeline.
    for method in ("step", "set_timesteps"):
        if unknown := calls.get(method, set()) - {"", *_arguments(getattr(kind, method))}:
            return f"its loop passes {min(unknown)} to {method}(), and {kind.__name__} takes none"
    if isinstance(getattr(kind, "init_noise_sigma", None), property) and "scale_model_input" not in calls:
        return f"its loop does not scale the model's input, which {kind.__name__} needs"
    return None


def _scheduler_calls(pipeline_class: type) -> dict[str, set[str]]:
    """The methods that the pipeline's `__call__` calls on its scheduler, each with its keywords and an empty name."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(pipeline_class.__call__)))
    except (OSError, SyntaxError):  # as for a class that was typed into a console
        return {}
    calls: dict[str, set[str]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (called := ast.unparse(node.func)).startswith("self.scheduler."):
            calls.setdefault(called.rpartition(".")[2], {""}).update(word.arg or "" for word in node.keywords)
    assigned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    if "sigmas" in assigned and "retrieve_timesteps(" in ast.unparse(tree):  # That helper passes them on.
        calls.setdefault("set_timesteps", set()).add("sigmas")
    return calls


def _flow_settings(kind: Any, own: Any) -> dict[str, Any]:
    """Flow matching is written in two ways: as a scheduler of its own, and as a mode of the multistep solvers."""
    if not _is_flow(own):
        return {}
    shift = own.config.get(_shift_key(own), 1.0)
    if "shift" in _arguments(kind):
        return {"shift": shift}
    return {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": shift}


def _shifted(scheduler: Any, shift: float) -> Any:
    kind, key = type(scheduler), _shift_key(scheduler)
    label = f"--flow-shift {shift:g}: this model's {kind.__name__}"
    if scheduler.config.get("use_dynamic_shifting"):
        raise ArgumentError(f"{label} takes its shift from the image's size; leave it out")
    if key not in _arguments(kind):
        raise ArgumentError(f"{label} has no flow shift; leave it out")
    return kind.from_config(scheduler.config, **{key: shift})


def _shift_key(scheduler: Any) -> str:
    """A config keeps the keys of the scheduler that it came from, so the class decides."""
    has_mode = "flow_shift" in _arguments(type(scheduler))
    return "flow_shift" if has_mode and scheduler.config.get("use_flow_sigmas") else "shift"


def _arguments(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters
