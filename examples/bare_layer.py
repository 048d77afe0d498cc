"""Sparse attention in a model of your own. Runs as it is, on random tensors."""

import torch

import mindsd_kit

GRID, TEXT_LEN, LAYERS, STEPS = (5, 16, 16), 32, 2, 5

attention = mindsd_kit.SparseAttention("rainfusion", dense_first_steps="20%")
for step in range(STEPS):
    attention.set_step(step, STEPS)
    for layer in range(LAYERS):
        q, k, v = torch.randn(3, 1, 4, TEXT_LEN + 5 * 16 * 16, 64)  # [batch, heads, tokens, head size]
        out = attention(q, k, v, grid=GRID, layer=layer, text_len=TEXT_LEN)
print(attention.report())
