"""Sparse attention in a plain-PyTorch DiT that edits a video after a reference image. Runs as it is, untrained."""

import torch
from torch import nn

import mindsd_kit

CHANNELS, WIDTH, HEADS = 4, 64, 2


class Block(nn.Module):
    def __init__(self, attention, layer, num_layers):
        super().__init__()
        self.attention, self.place = attention, {"layer": layer, "num_layers": num_layers}
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.modulation = nn.Linear(WIDTH, 2 * WIDTH)
        self.qkv, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x, time, tokens):
        shift, gain = self.modulation(time).chunk(2, dim=2)
        q, k, v = self.qkv(self.norm(x) * (1 + gain) + shift).unflatten(2, (3, HEADS, -1)).unbind(2)
        out = self.attention(q, k, v, layout="BSND", **self.place, **tokens)  # in place of SDPA
        x = x + self.merge(out.flatten(2))
        return x + self.mlp(self.norm(x))


class DiT(nn.Module):
    """One sequence holds the text, the video and the reference image."""

    def __init__(self, attention, num_layers=3):
        super().__init__()
        self.embed, self.time = nn.Linear(CHANNELS + 3, WIDTH), nn.Linear(1, WIDTH)
        self.blocks = nn.ModuleList(Block(attention, layer, num_layers) for layer in range(num_layers))
        self.head = nn.Linear(WIDTH, CHANNELS)

    def forward(self, video, reference, text, t):
        """`video` and `reference` are [batch, frames, height, width, channels]."""
        tokens = {"text_len": text.shape[1], "grid": video.shape[1:4], "references": [reference.shape[1:4]]}
        x = torch.cat([text, self.with_positions(video, 0), self.with_positions(reference, -1)], dim=1)
        time = self.time(x.new_full((1, 1, 1), t))
        for block in self.blocks:
            x = block(x, time, tokens)
        return self.head(x[:, text.shape[1] :][:, : video.shape[1:4].numel()]).unflatten(1, video.shape[1:4])

    def with_positions(self, latents, start):
        positions = torch.cartesian_prod(*(torch.linspace(start, start + 1, side) for side in latents.shape[1:4]))
        positions = positions.to(latents).expand(len(latents), -1, -1)
        return self.embed(torch.cat([latents.flatten(1, 3), positions], dim=2))


@torch.no_grad()
def sample(model, attention, video, reference, text, steps=5):
    for step in range(steps):
        attention.set_step(step, steps)
        video = video - model(video, reference, text, 1 - step / steps) / steps
    return video


if __name__ == "__main__":
    # A preset's name or a YAML path works too. One instance serves all layers.
    config = {"sparsity": 0.8, "max_error": 0.1, "dense_first_steps": "20%", "min_tokens": 1024}
    attention = mindsd_kit.SparseAttention(config)
    noise, reference = torch.randn(1, 5, 16, 20, CHANNELS), torch.randn(1, 1, 12, 14, CHANNELS)
    video = sample(DiT(attention), attention, noise, reference, text=torch.randn(1, 32, WIDTH))
    print(attention.report())
