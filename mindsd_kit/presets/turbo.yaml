# The whole stack: sparse attention, 8-bit attention where a kernel gains by it, a step cache, and the fast decode.
version: 1
method: auto
sparsity: 0.8
max_error: 0.1
dense_first_steps: 6%
dense_last_steps: 0
dense_first_layers: 0
precision: auto
cache: {method: replay, budget: 50%}
decode: fast
