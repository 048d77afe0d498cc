"""The operators that work on one token at a time: norms and RoPE."""
