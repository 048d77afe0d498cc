# MindIE-SD's rf_v2: every step and layer is sparse.
version: 1
method: rainfusion
sparsity: 0.8
dense_first_steps: 0
dense_last_steps: 0
dense_first_layers: 0
