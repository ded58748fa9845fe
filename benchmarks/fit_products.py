"""Fits the costs in ml/kernels/matmul_tiles.py to the output of sweep_products.py, and prints them.

Usage: fit_products.py SWEEP.json
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from fit import fit_tile
from scipy.optimize import least_squares

from pumice.ml.kernels import matmul_tiles, tiles

LAUNCH = 4.0  # microseconds that every variant pays
TRIALS = 800


def fit(
    cases: Sequence[tuple[str, matmul_tiles.Product, dict[matmul_tiles.Streaming, float]]],
    start: Sequence[float],
    estimate: Callable[[matmul_tiles.Streaming, matmul_tiles.Product, list[float]], float],
) -> list[float]:
    """The costs, and for each case the time of the way that they choose as a share of the best."""

    def guesses(values: list[float]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _, product, timed in cases:
            yield np.array(list(timed.values())), np.array([LAUNCH + estimate(way, product, values) for way in timed])

    def misfit(logs: np.ndarray) -> np.ndarray:
        errors = [0.01 * (logs - np.log(start))]
        for took, guess in guesses(np.exp(logs).tolist()):
            # What matters is the order of the variants that are, or are thought to be, among the best.
            weight = np.maximum(took.min() / took, guess.min() / guess) ** 4
            error = np.log(guess / took)
            errors.append(weight * (error - 0.9 * np.average(error, weights=weight)) / np.sqrt(weight.sum()))
        return np.concatenate(errors)

    def regret(logs: np.ndarray) -> float:
        """The time that the rule loses, with ways that it thinks nearly as good taking a share of the choice."""
        total = 0.04 * np.sum((logs - fitted) ** 2)  # costs that stray far would not hold at other sizes
        for took, guess in guesses(np.exp(logs).tolist()):
            loss = np.log(took / took.min())
            total += np.average(loss + 5 * loss**2, weights=(guess.min() / guess) ** 80)
        return total

    logs = fitted = least_squares(misfit, np.log(start), max_nfev=8).x
    random = np.random.default_rng(0)
    least = regret(logs)
    for _ in range(TRIALS):  # the number of workgroups that fit a unit moves in steps, which no gradient shows
        trial = logs + random.normal(0, 0.4, len(logs)) * (random.random(len(logs)) < 3 / len(logs))
        if (found := regret(trial)) < least * 0.997:
            logs, least = trial, found
    values = np.exp(logs).tolist()
    losses = [took[guess.argmin()] / took.min() for took, guess in guesses(values)]
    print(f"# the rule's choice takes {np.exp(np.mean(np.log(losses))):.3f} of the best time")
    print("#", {case[0]: round(float(loss), 2) for case, loss in zip(cases, losses, strict=True) if loss > 1.12})
    return values


def shown(values: Iterable[float]) -> str:
    return ", ".join(f"{value:.3g}" for value in values)


def main(path: str) -> None:
    sweep = json.loads(Path(path).read_text())
    limits = SimpleNamespace(shared_memory=48 << 10, invocations=1024)
    device = SimpleNamespace(units=sweep["units"], subgroup=32, kind="discrete", limits=limits, register_file=65536)
    tilings = [tiles.GemmTiling(tile, fill) for tile in matmul_tiles.TILES for fill in tiles.FILLS]
    few, by_tile = [], defaultdict(list)
    for row in sweep["rows"]:
        problem, times = tiles.GemmProblem(**row["product"]["problem"]), row["times"]
        product = matmul_tiles.Product(**row["product"] | {"problem": problem})
        if problem.rows <= matmul_tiles.FEW_ROWS:
            timed = {way: times[str(way)] for way in matmul_tiles.streaming(product, device) if str(way) in times}
            # Hopeless ways are left out to save time.
            few.append((row["name"], product, {way: t for way, t in timed.items() if t < 3 * min(timed.values())}))
        elif product.b_bits >= 16:
            for way in (way for way in tilings if str(way) in times):
                by_tile[way.tile].append((way, problem, times[str(way)]))

    for tile, timed in by_tile.items():
        print(f"{tile}: TileCosts({shown(fit_tile(matmul_tiles.tiled_estimate, timed, device, LAUNCH))})")

    def streaming(way: matmul_tiles.Streaming, product: matmul_tiles.Product, values: list[float]) -> float:
        return matmul_tiles.estimate(way, product, device, matmul_tiles.StreamingCosts(*values))

    if few:
        print(f"StreamingCosts({shown(fit(few, matmul_tiles.STREAMING_COSTS, streaming))})")


if __name__ == "__main__":
    main(*sys.argv[1:])
