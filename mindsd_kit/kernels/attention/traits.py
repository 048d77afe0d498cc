"""What planning must know about the attention kernel that will run."""

from typing import NamedTuple

# No shorter call is timed on an accelerator, or made sparse. It would gain little, and an image of 1024² stays exact.
MIN_ACCELERATED_TOKENS = 8192


class Traits(NamedTuple):
    """A kernel's `traits(device, dtype, tokens, precision)` returns one, or None if it would not run there.

    The device and the dtype are None where they are not known yet. What depends on the machine is in its profile.
    """

    fine_blocks: tuple[int, int]  # the smallest blocks that run at full speed, and are cheap to plan at this length
    min_tokens: int = MIN_ACCELERATED_TOKENS
    min_ranked_tokens: int = MIN_ACCELERATED_TOKENS  # for `adaptive` and under an error limit, if those are not timed
    summary_size: int = 32
    keeps_plans: bool = True  # orders and budgets cost too much to make on every call
    launch_settings: int = 1  # how many there are to choose from; `BlockPlan.launch` is 0 for the default
