"""Fits the costs in ml/kernels/tiles.py to the output of sweep.py, and prints them.

Usage: fit.py SWEEP.json [bytes of shared memory that a unit's workgroups have between them]
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy.optimize import least_squares, nnls

from pumice.ml.kernels import tiles

LAUNCH = 3.0  # microseconds that every variant pays


def fit_tile(
    estimate: Callable[..., float],
    timed: Sequence[tuple[tiles.GemmTiling, tiles.GemmProblem, float]],
    device: SimpleNamespace,
    launch: float,
    weights: Sequence[float] | float = 1,
) -> tiles.TileCosts:
    """A tile's costs, from (tiling, product, microseconds). For each size of a wave, the estimate is linear in them."""
    took = np.array([one[-1] for one in timed])
    weights, fits = np.asarray(weights) / took, []
    for resident in range(1, 9):
        units = [tiles.TileCosts(resident, *row) for row in np.eye(6)[:, 1:]]
        guesses = np.array([[estimate(*one[:2], device, unit) for unit in units] for one in timed])
        fixed = guesses[:, :1]
        costs, misfit = nnls((guesses[:, 1:] - fixed) * weights[:, None], (took - launch - fixed[:, 0]) * weights)
        fits.append((misfit * 1.01**resident, tiles.TileCosts(resident, *(float(f"{cost:.3g}") for cost in costs))))
    return min(fits)[1]


def main(path: str, shared: str = "") -> None:
    sweep = json.loads(Path(path).read_text())
    device = SimpleNamespace(units=sweep["units"], subgroup=32, vendor="NVIDIA", register_file=65536)
    every = (*tiles.SHARED, *tiles.COOPERATIVE, *tiles.FORWARD)
    named = {str(tiling): tiling for tile in every for tiling in (tiles.GemmTiling(tile, fill) for fill in tiles.FILLS)}
    cases = []
    for row in sweep["rows"]:
        patches = row["product"]["patches"]
        product = tiles.GemmProblem(**row["product"] | {"patches": patches and tiles.Patches(**patches)})
        timed = {named[name]: 1e6 * seconds for name, seconds in row["seconds"].items() if name in named}
        cases.append((row["name"], product, timed))

    def guesses(product: tiles.GemmProblem, timed: dict) -> np.ndarray:
        return np.array([LAUNCH + tiles.estimate(tiling, product, device) for tiling in timed])

    tiles.SHARED_PER_UNIT = int(shared) if shared else tiles.SHARED_PER_UNIT
    for tile in dict.fromkeys(tiling.tile for *_, timed in cases for tiling in timed if tiling.tile in tiles.FORWARD):
        found = [(way, product, timed) for _, product, timed in cases for way in timed if way.tile == tile]
        timings = [(way, product, timed[way]) for way, product, timed in found]
        weights = [(min(timed.values()) / timed[way]) ** 1.5 for way, _, timed in found]  # most where it is the best
        print(f"{tile}: {tuple(fit_tile(tiles.tile_estimate, timings, device, LAUNCH, weights))}")
    cases = [case for case in cases if next(iter(case[2])).tile not in tiles.FORWARD]
    for cores in (["shared"], ["cooperative"]):
        own = [case for case in cases if next(iter(case[2])).tile.core in cores]

        if not own:
            continue

        def misfit(logs: np.ndarray, cores: list = cores, own: list = own) -> np.ndarray:
            for core, values in zip(cores, np.exp(logs).reshape(len(cores), -1), strict=True):
                tiles.COSTS[core] = tiles.Costs(*(float(value) for value in values))
            errors = []
            for _, product, timed in own:
                took, guess = np.array(list(timed.values())), guesses(product, timed)
                # What matters is the order of the variants that are, or are thought to be, among the best.
                weight = np.maximum(took.min() / took, guess.min() / guess) ** 2
                error = np.log(guess / took)
                errors.append(weight * (error - 0.8 * np.average(error, weights=weight)))
            return np.concatenate(errors)

        start = np.log([value for core in cores for value in tiles.COSTS[core]])
        misfit(least_squares(misfit, start, bounds=(start - 4, start + 4), max_nfev=15).x)
        losses = {name: list(t.values())[guesses(product, t).argmin()] / min(t.values()) for name, product, t in own}
        for core in cores:
            print(f'"{core}": Costs({", ".join(f"{value:.3g}" for value in tiles.COSTS[core])}),')
        print(f"# the rule's choice takes {np.exp(np.mean(np.log(list(losses.values())))):.3f} of the best time")
        print("#", {name: round(loss, 2) for name, loss in losses.items() if loss > 1.2})


if __name__ == "__main__":
    main(*sys.argv[1:])
