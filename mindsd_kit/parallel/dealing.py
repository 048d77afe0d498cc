"""Deals a layer's heads out to the ranks: under an error limit they differ, and the slowest rank sets the pace."""

import numpy as np


def deal(work: np.ndarray, ranks: int) -> np.ndarray:
    """`[ranks, heads each]`. Equal hands keep the exchange even, and each kernel at one size."""
    hands = np.argsort(-work, kind="stable").reshape(-1, ranks)
    hands[1::2] = hands[1::2, ::-1].copy()  # there and back
    hands = hands.T.copy()
    while True:  # Swap two heads for as long as that evens out their ranks.
        own = work[hands]
        moved = own[:, :, None, None] - own
        gap = own.sum(axis=1)[:, None, None, None] - own.sum(axis=1)[:, None]
        gain = moved * (gap - moved)
        best = np.unravel_index(gain.argmax(), gain.shape)
        if gain[best] <= 1e-9 * own.mean() ** 2:
            return hands
        hands[best[:2]], hands[best[2:]] = hands[best[2:]], hands[best[:2]]


def busiest(work: np.ndarray, hands: np.ndarray) -> float:
    """The busiest rank's work, as a multiple of the mean."""
    loads = work[hands].sum(axis=1)
    return float(loads.max() / loads.mean()) if loads.any() else 1.0
