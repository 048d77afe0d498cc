"""The operators that make a block plan, each with its reference and its kernels."""
