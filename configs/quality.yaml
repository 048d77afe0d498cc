# Stays closest to the dense result.
version: 1
method: auto
sparsity: 0.6
dense_first_steps: 40%
dense_last_steps: 0
dense_first_layers: 1
