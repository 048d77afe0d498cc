"""What the patch costs where sparse attention would not pay."""

from collections.abc import Iterator
from typing import Any

import torch

from mindsd_kit.measure.operators import compare_with_peer
from mindsd_kit.measure.timing import Case, Setup, without_warnings


def short_sequences(setup: Setup) -> Iterator[Case]:
    from mindsd_kit.demo.pipeline import load_demo_pipeline
    from mindsd_kit.patching import patch

    plain, patched = (load_demo_pipeline(setup.dtype).to(setup.device) for _ in range(2))
    patch(patched)
    for pipeline in (plain, patched):
        pipeline.set_progress_bar_config(disable=True)

    def run(pipeline: Any) -> torch.Tensor:
        return pipeline(
            num_frames=3, num_inference_steps=2, generator=torch.Generator().manual_seed(0), output_type="pt"
        )[0]

    with without_warnings():  # Every generation would say that nothing was sparse.
        case = compare_with_peer(
            "patched demo pipeline: 768 tokens, all dense",
            "unpatched",
            lambda: run(plain),
            lambda: run(patched),
            setup,
            exact=True,
        )
    yield case
