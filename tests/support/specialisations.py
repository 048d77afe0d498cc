"""What Triton would compile for models of real width, on meta tensors. For `in_compiling_process`."""

import contextlib
from unittest import mock

import torch

from mindsd_kit import patch
from mindsd_kit.evaluate.bench import models
from mindsd_kit.evaluate.bench.sparse_kernel import grid_of
from mindsd_kit.kernels import dispatch, first_use
from mindsd_kit.sparse.reuse import PlanMemory
from tests.support.offline import without_gpu
from tests.support.profiles import assumed_timings


def after_warm_up(config, names):
    """For each model, the binaries that a dense, an ordering and a later step launch.

    Those that the warm-up has not met are `new`, and those that no first-use case has run are `unchecked`.
    """
    chosen = [model for model in models.MODELS if any(name in model.name for name in names)]
    return {f"{model.name}, {model.tokens} tokens": _after_warm_up(config, model) for model in chosen}


@torch.no_grad()
def _after_warm_up(config, model):
    import triton

    module, inputs = models.build(model, grid_of(model.tokens), torch.device("meta"), torch.bfloat16)
    if "img_ids" in inputs:  # The patch reads the grid from their values.
        inputs |= {name: x for name, x in model.build(1, grid_of(model.tokens))[1].items() if name.endswith("_ids")}
        module.pos_embed.register_forward_hook(lambda _, __, tables: tuple(x.to("meta") for x in tables))
    handle, wanted, begin_pass = patch(module, "balanced", **config), set(), PlanMemory.begin_pass
    checked, cases, records = set(), set(), [wanted]

    def skip_compiling(key, fn, **_):
        records[-1].add((fn.name, key))
        return True

    def run_case(operator, kernel, arguments):
        if (call := (kernel.case, arguments[0].dtype, operator.variant(*arguments))) not in cases and kernel.case:
            cases.add(call)
            records.append(checked)
            with contextlib.suppress(NotImplementedError):  # It reads its results, which have no values.
                kernel.case(kernel.run, first_use.SeededTensors(torch.device("meta"), call[1]), *call[2])
            records.pop()

    def read_nothing(memory, step):
        for entry in memory._entries.values():
            entry.unread_work = None
        begin_pass(memory, step)

    with (
        triton.knobs.runtime.scope(),
        mock.patch.dict(dispatch._BACKEND_OF_DEVICE, meta="triton"),
        mock.patch.object(PlanMemory, "begin_pass", read_nothing),
        mock.patch.object(dispatch.Operator, "_fault", run_case),
        assumed_timings(),
        without_gpu(compile=True),
    ):
        triton.knobs.runtime.jit_cache_hook = skip_compiling
        handle.warmup()
        warm = set(wanted)
        wanted.clear()
        for step in (0, 12, 13):
            handle.set_step(step, 50)
            module(**inputs)
    launched = sorted({name for name, _ in wanted})
    return {"launched": launched, "new": sorted(wanted - warm), "unchecked": sorted(wanted - checked)}
