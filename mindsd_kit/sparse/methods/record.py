"""What the rest of the package knows about a method. Its options are in `config/options.py`, which needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.planning.request import PlanRequest


@dataclass(frozen=True)
class Method:
    """
    Attributes:
        plan: `(request, options)` → the block plan.
        uses_block_stats: it ranks the kernel's finest blocks by their error, and so meets `max_error` by itself.
        orders_by_content: under these options, its orders are worth keeping, and it takes earlier ones.
    """

    plan: Callable[[PlanRequest, Any], BlockPlan]
    uses_block_stats: bool = False
    orders_by_content: Callable[[Any], bool] = lambda options: False
