"""The `decode` key: the pipeline's VAE decodes by `mindsd_kit.vae`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from mindsd_kit import vae
from mindsd_kit.config import Config
from mindsd_kit.parallel import checks, groups
from mindsd_kit.patching import upstream
from mindsd_kit.patching.context import Generation
from mindsd_kit.patching.patch_state import PipelineFeature
from mindsd_kit.sparse.report import Report


class FastDecode(PipelineFeature):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._decoder = vae.FastDecoder()

    @classmethod
    def wanted(cls, config: Config) -> bool:
        return config.decode == "fast"

    def install(self, pipeline: Any) -> None:
        if checks.ranks_per_job(self.config) > 1:
            peers = groups.peers_of(self.config)
            self._decoder.ranks = vae.DecodeRanks([group for group in (peers.sequence, peers.guidance) if group])
        vae.install(_vae_of(pipeline), self._decoder)

    def remove(self, pipeline: Any) -> None:
        vae.remove(_vae_of(pipeline), self._decoder)

    @contextlib.contextmanager
    def during(self, generation: Generation, pipeline: Any) -> Iterator[None]:
        self._decoder.note, model = None, _vae_of(pipeline)
        if model is not None and not vae.is_known(model):
            generation.note(f"decode: fast does not know {type(model).__name__}, which decodes as stock")
        with contextlib.ExitStack() as stack:
            if vae.decoder_of(model) is None:  # It was assigned after `patch`.
                vae.install(model, self._decoder)
                stack.callback(vae.remove, model, self._decoder)
            # A preview between steps may be made by one rank alone.
            stack.enter_context(vae.on_every_rank(lambda: not generation.is_denoising))
            yield

    def report(self, generation: Generation, report: Report) -> Report:
        return dataclasses.replace(report, notes=(*report.notes, *filter(None, [self._decoder.note])))


def _vae_of(pipeline: Any) -> Any:
    return upstream.uncompiled(getattr(pipeline, "vae", None))
