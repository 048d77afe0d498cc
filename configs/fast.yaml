# Speed first.
version: 1
method: auto
sparsity: 0.9
dense_first_steps: 10%
dense_last_steps: 0
dense_first_layers: 0
