"""RainFusion 2.0: order tokens by windows, and keep the key blocks whose mean best matches the query block's."""

from mindsd_kit.config.options import RainFusionOptions
from mindsd_kit.kernels.ordering import without_autocast
from mindsd_kit.kernels.planning.moments import MOMENTS
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.planning.arrangement import Arrangement, add_blocks
from mindsd_kit.sparse.planning.orders import static_order, window_order
from mindsd_kit.sparse.planning.request import PlanRequest


def plan(request: PlanRequest, options: RainFusionOptions) -> BlockPlan:
    q, k = request.q, request.k
    static = static_order(request.layout.spans, window_order, options.window, options.protect_first_frame, q.device)
    tokens = Arrangement.of(request, static)
    q_means, k_means = (
        request.run(MOMENTS, x, tokens.order, tokens.lengths, block, None).means
        for x, block in zip((q, k), request.block_size, strict=True)
    )
    with without_autocast(q.device):
        scores = ((q_means * request.scale).unflatten(1, (k.shape[1], -1)) @ k_means[:, :, None].mT).flatten(1, 2)
    return add_blocks(request, tokens.protected_plan, scores, request.kept_share)  # A softmax would rank alike.
