# Speed first.
version: 1
method: auto
sparsity: 0.9
max_error: 0.2
dense_first_steps: 10%
dense_last_steps: 0
dense_first_layers: 0
