"""The shape of the tree of halvings. It depends on the number of tokens alone, so the host never waits for it."""

from collections.abc import Iterator

from mindsd_kit.plan import block_count


def levels(tokens: int, group: int) -> Iterator[tuple[list[int], list[int]]]:
    """From the root down: the sizes of a level's nodes, and of their lower halves, which hold whole groups."""
    sizes = [tokens]
    while max(sizes) > group:
        lowers = [min(size, block_count(size, 2 * group) * group) for size in sizes]
        yield sizes, lowers
        sizes = [half for size, lower in zip(sizes, lowers, strict=True) for half in (lower, size - lower) if half]
