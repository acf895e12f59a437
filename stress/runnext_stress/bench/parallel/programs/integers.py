"""Work on integers."""

from typing import Any

import numpy as np


def life(start: Any, steps: int) -> Any:
    board = (start > 160).astype(np.uint8)
    for _ in range(steps):
        neighbours = (
            board[:-2, :-2] + board[:-2, 1:-1] + board[:-2, 2:] + board[1:-1, :-2]
            + board[1:-1, 2:] + board[2:, :-2] + board[2:, 1:-1] + board[2:, 2:]
        )  # fmt: skip
        board[1:-1, 1:-1] = (neighbours == 3) | ((board[1:-1, 1:-1] == 1) & (neighbours == 2))
    return board


def collatz(n: Any, steps: int) -> Any:
    lengths = np.zeros_like(n)
    for _ in range(steps):
        going = n != 1
        n = np.where(going, np.where(n % 2 == 0, n // 2, 3 * n + 1), n)
        lengths += going
    return n, lengths


def min_hash(keys: Any, steps: int) -> Any:
    """The least SplitMix64 hash of the keys, for each of many salts."""
    signature = np.zeros(steps, np.uint64)
    for salt in range(steps):
        h = keys.astype(np.uint64) + np.uint64(salt << 32)
        h = (h ^ (h >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        h = (h ^ (h >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        h ^= h >> np.uint64(31)
        signature[salt] = h.min()
    return signature
