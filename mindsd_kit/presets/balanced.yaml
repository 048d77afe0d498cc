# The default.
version: 1
method: auto
sparsity: 0.8
max_error: 0.1
dense_first_steps: 20%
dense_last_steps: 0
dense_first_layers: 0
