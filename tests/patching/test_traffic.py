"""Counts what a rank sends, with the real exchange on a model of full size that has no storage."""

from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
import torch

from mindsd_kit import patch
from mindsd_kit.parallel import groups
from tests.support.marks import needs_ulysses

PAGE = (Path(__file__).parents[2] / "docs/devices.md").read_text()
LAYERS, HEADS, TOKENS = 40, 40, 21 * 45 * 80


class Wire:
    """Rank 0's view of torch.distributed. What it addresses to itself is not sent."""

    def __init__(self, ranks):
        self.ranks, self.bytes, self.collectives = ranks, 0, 0

    def all_to_all_single(self, out, x, coming, going, group):
        self._send(x[going[0] :].nbytes)

    def all_gather(self, parts, x, group):
        self._send(x.nbytes * (self.ranks - 1))

    def all_gather_object(self, values, value, group):
        values[:] = [value] * self.ranks

    def _send(self, size):
        self.bytes, self.collectives = self.bytes + size, self.collectives + 1


@needs_ulysses
@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.full), pytest.param(4, marks=pytest.mark.full), 8])
@torch.no_grad()
def test_wan_14b_at_720p_sends_what_the_docs_say(ranks, monkeypatch):
    wire, members = Wire(ranks), SimpleNamespace(rank=lambda: 0, size=lambda: ranks)
    for name in ("all_to_all_single", "all_gather", "all_gather_object"):
        monkeypatch.setattr(torch.distributed, name, getattr(wire, name))
    monkeypatch.setattr(groups, "peers_of", lambda *_: SimpleNamespace(sequence=groups.Group(members, members)))
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    with torch.device("meta"):
        model = diffusers.WanTransformer3DModel(num_layers=LAYERS, num_attention_heads=HEADS).to(torch.bfloat16)
        latents, text = torch.empty(1, 16, 21, 90, 160).bfloat16(), torch.empty(1, 512, 4096).bfloat16()
        timestep = torch.empty(1)
    with patch(model, "dense", ulysses=ranks):
        assert model(latents, timestep, text)[0].shape == latents.shape

    of_others = TOKENS // ranks * (HEADS - HEADS // ranks) * 128 * 2  # its tokens of their heads, for Q, K, V and O
    assert (wire.collectives, wire.bytes) == (2 * LAYERS + 1, 4 * LAYERS * of_others + latents.nbytes * (1 - 1 / ranks))
    assert f"| {ranks} | {2 * wire.bytes / 1e9:.1f} GB |" in PAGE
