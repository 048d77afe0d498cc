"""What a config says about one layer at one step."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from mindsd_kit import arguments
from mindsd_kit.config.schema import Config, Rule
from mindsd_kit.errors import ArgumentError

UNKNOWN_STEP = "the step is not known, so step schedules are off; call set_step(i, total)"
MIN_STEPS_TO_CACHE = 10  # Shorter schedules are those of distilled models, whose steps have little in common.


class Step(NamedTuple):
    number: int  # from 0
    total: int


class Layer(NamedTuple):
    model: str
    number: int  # from 0, in execution order
    total: int | None


class Settings(NamedTuple):
    method: str
    options: Mapping[str, object]
    sparsity: float
    max_error: float | None


def read_step(i: int, total: int) -> Step:
    step = Step(arguments.integer("i", i, 0), arguments.integer("total", total, 1))
    if step.number >= step.total:
        raise ArgumentError(f"i={i} must be below total={total}; steps count from 0")
    return step


def starts_over(before: Step | None, step: Step) -> bool:
    """For steps that the user sets: step 0, an earlier step or another total begins a generation."""
    return before is None or step.number == 0 or step.number < before.number or step.total != before.total


def matching_rules(config: Config, layer: Layer, step: Step | None) -> Iterator[tuple[int, Rule]]:
    for index, rule in enumerate(config.rules):
        if (
            rule.model in (None, layer.model)
            and (rule.layers is None or _selects(rule.layers, layer))
            and (rule.steps is None or (step is not None and _selects(rule.steps, step)))
        ):
            yield index, rule


def apply_rules(config: Config, rules: list[Rule]) -> Settings:
    settings = Settings(config.method, config.options, config.sparsity, config.max_error)
    for rule in rules:
        if rule.options is not None or rule.method is not None:
            # Options belong to a method, so the two are set together.
            method = rule.method or config.method
            inherited = config.options if method == config.method else {}
            settings = settings._replace(method=method, options=inherited if rule.options is None else rule.options)
        if rule.sparsity is not None:
            settings = settings._replace(sparsity=rule.sparsity)
        if rule.sets_max_error:
            settings = settings._replace(max_error=rule.max_error)
    return settings


def dense_key(config: Config, layer: Layer, step: Step | None) -> str | None:
    """The `dense_*` key that keeps this call dense, if any."""
    if step is not None and step.number < how_many(config.dense_first_steps, step):
        return "dense_first_steps"
    if step is not None and step.number >= step.total - how_many(config.dense_last_steps, step):
        return "dense_last_steps"
    if layer.number < how_many(config.dense_first_layers, layer):
        return "dense_first_layers"
    return None


def is_set(amount: int | str) -> bool:
    return amount not in (0, "0%")


def uses_steps(config: Config) -> bool:
    amounts = (config.dense_first_steps, config.dense_last_steps)
    return any(map(is_set, amounts)) or any(rule.steps for rule in config.rules)


def how_many(amount: int | str, position: Step | Layer) -> int:
    if isinstance(amount, int):
        return amount
    if position.total is None:
        raise ArgumentError(f"the config selects layers by percentage ({amount}), so pass num_layers with each call")
    return math.ceil(Fraction(amount.removesuffix("%")) * position.total / 100)


def _selects(selection: str, position: Step | Layer) -> bool:
    for item in selection.split(","):
        first, _, last = item.partition("-")
        if item.endswith("%"):
            selected = range(how_many(first, position), how_many(last, position))
        else:
            selected = range(int(first), int(last or first) + 1)
        if position.number in selected:
            return True
    return False
