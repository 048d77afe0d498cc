"""Orders each head's tokens by content, and keeps exact the blocks that a summary would get most wrong."""

from dataclasses import replace

from mindsd_kit.config.options import AdaptiveOptions
from mindsd_kit.kernels.planning.group import GROUP
from mindsd_kit.kernels.planning.metric import METRIC
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.methods.record import Method
from mindsd_kit.sparse.planning.arrangement import Arrangement
from mindsd_kit.sparse.planning.error_limit import choose_blocks
from mindsd_kit.sparse.planning.orders import static_order, window_order
from mindsd_kit.sparse.planning.outlying_keys import merged_outliers
from mindsd_kit.sparse.planning.request import PlanRequest

_WINDOW = (1, 8, 8)


def plan(request: PlanRequest, options: AdaptiveOptions) -> BlockPlan:
    q, k, layout, run = request.q, request.k, request.layout, request.run
    q_block, k_block = request.block_size
    first_frame = options.protect_first_frame
    tokens = Arrangement.of(request, static_order(layout.spans, window_order, _WINDOW, first_frame, q.device))
    summary_size = k_block if k_block % request.summary_size else request.summary_size

    # Two keys are alike if the queries give them like logits, and the other way round.
    free = tokens.order, tokens.free_count
    if (key_metric := request.earlier.key_metric) is None:
        key_metric = run(METRIC, q, *free, k.shape[1], False, request.scale)
    if options.order == "window":
        query_order = key_order = tokens.order
    elif request.earlier.orders is not None:
        query_order, key_order = map(tokens.fit, request.earlier.orders)
    else:
        most = layout.free_tokens(first_frame)
        query_order = run(GROUP, q, run(METRIC, k, *free, k.shape[1], True, 1.0), *free, most, q_block)
        points = k if request.max_error is None else merged_outliers(request, tokens, key_metric, summary_size)
        key_order = run(GROUP, points, key_metric, *free, most, summary_size)
        del points  # It is as large as the keys.
    ordered = replace(tokens.protected_plan, query_order=query_order, key_order=key_order, summary_size=summary_size)
    return choose_blocks(request, replace(ordered, key_metric=key_metric), request.kept_share, key_metric)


ADAPTIVE = Method(plan, uses_block_stats=True, orders_by_content=lambda options: options.order != "window")
