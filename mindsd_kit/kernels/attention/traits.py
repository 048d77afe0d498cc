"""What planning must know about the attention kernel that will run."""

import math
from typing import NamedTuple


class Traits(NamedTuple):
    """A kernel's `traits(device, dtype, tokens, precision)` returns one, or None if it would not run there.

    The device and the dtype are None where they are not known yet.
    """

    min_tokens: int  # the shortest sequence on which planning and a sparse call beat dense attention
    min_ranked_tokens: int  # the same for `adaptive` and under an error limit, which take more planning
    min_content_tokens: int  # the shortest on which ordering tokens by content pays for itself
    fine_blocks: tuple[int, int]  # the smallest blocks that run at full speed, and are cheap to plan at this length
    summary_size: int = 32
    keeps_plans: bool = True  # orders and budgets cost too much to make on every call
    break_even_work: float = math.inf  # the share of dense attention's work above which dense attention is faster
    gains_by_8bit: bool = False
    min_limited_tokens: int = 0  # the shortest under an error limit, if that is longer than `min_ranked_tokens`
    min_remeasured_tokens: int = 0  # the same where budgets are measured in every step, as in a short schedule
