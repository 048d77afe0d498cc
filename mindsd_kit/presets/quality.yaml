# Stays closest to the dense result.
version: 1
method: auto
sparsity: 0.8
max_error: 0.05
dense_first_steps: 30%
dense_last_steps: 0
dense_first_layers: 1
