"""The programs, each with its inputs, its sizes and its kind."""

from collections.abc import Callable
from typing import Any, NamedTuple

from runnext_stress.bench.parallel.inputs import Inputs
from runnext_stress.bench.parallel.programs import (
    explicit,
    fluids,
    images,
    implicit,
    integers,
    learning,
    loops,
    monte_carlo,
    pairs,
)

SIZES = ("mid", "large")


class Program(NamedTuple):
    fn: Callable[..., Any]
    inputs: Callable[[Inputs], list[Any]]
    mid: tuple[int, int]  # elements and steps
    large: tuple[int, int]

    def arguments(self, size: str, scale: float = 1) -> list[Any]:
        """The scale changes the steps at the mid size, and the elements at the large one."""
        elements, steps = {"mid": self.mid, "large": self.large}[size]
        if size == "mid":
            steps = max(1, round(steps * scale))
        else:
            elements = round(elements * scale)
        return [*self.inputs(Inputs(elements)), steps]


def _by_name(*programs: Program) -> dict[str, Program]:
    return {program.fn.__name__.replace("_", "-"): program for program in programs}


ARRAY_PROGRAMS = _by_name(
    Program(explicit.heat_1d, lambda d: [d.line()], (10_000, 5000), (4_000_000, 5)),
    Program(explicit.burgers_1d, lambda d: [d.line()], (5_000, 3900), (2_000_000, 15)),
    Program(explicit.wave_2d, lambda d: [d.square(), d.square()], (40_000, 320), (4_000_000, 2)),
    Program(explicit.maxwell_2d, lambda d: [d.square()], (60_000, 270), (4_000_000, 6)),
    Program(explicit.heat_3d, lambda d: [d.cube()], (64_000, 290), (8_000_000, 2)),
    Program(explicit.gray_scott, lambda d: [d.square()], (16_000, 340), (2_000_000, 5)),
    Program(implicit.fisher_1d, lambda d: [d.line()], (20_000, 320), (2_000_000, 6)),
    Program(implicit.poisson_2d, lambda d: [d.square()], (10_000, 1200), (4_000_000, 7)),
    Program(implicit.conjugate_gradient_2d, lambda d: [d.square()], (30_000, 87), (2_000_000, 2)),
    Program(implicit.red_black_3d, lambda d: [d.cube()], (33_000, 180), (3_000_000, 2)),
    Program(fluids.cavity, lambda d: [d.square()], (16_000, 110), (2_000_000, 2)),
    Program(fluids.shallow_water, lambda d: [d.square()], (25_000, 150), (2_000_000, 3)),
    Program(fluids.lattice_boltzmann, lambda d: [d.planes(9)], (90_000, 110), (4_000_000, 7)),
    Program(images.edges, lambda d: [d.grey()], (65_000, 120), (4_000_000, 3)),
    Program(images.blur, lambda d: [d.square().astype("float32")], (100_000, 72), (4_000_000, 2)),
    Program(images.denoise, lambda d: [d.square()], (50_000, 190), (4_000_000, 3)),
    Program(images.tone_map, lambda d: [d.pixels(3)], (75_000, 120), (6_000_000, 2)),
    Program(images.mandelbrot, lambda d: [d.plane(-0.5)], (90_000, 230), (2_000_000, 13)),
    Program(images.julia, lambda d: [d.plane(0)], (40_000, 540), (2_000_000, 15)),
    Program(pairs.n_body, lambda d: [d.points(3)], (30_000, 150), (3_000_000, 6)),
    Program(pairs.kuramoto, lambda d: [d.points(), d.points()], (6_000, 1500), (4_000_000, 8)),
    Program(pairs.mean_shift, lambda d: [d.points(), d.points()], (20_000, 760), (4_000_000, 7)),
    Program(integers.life, lambda d: [d.grey()], (100_000, 850), (9_000_000, 26)),
    Program(integers.collatz, lambda d: [d.integers()], (8_000, 1100), (2_000_000, 14)),
    Program(integers.min_hash, lambda d: [d.integers()], (15_000, 1600), (4_000_000, 14)),
    Program(monte_carlo.asian_option, lambda d: [d.line()], (10_000, 620), (2_000_000, 10)),
    Program(monte_carlo.ising, lambda d: [d.square()], (7_000, 270), (2_000_000, 3)),
    Program(monte_carlo.integral, lambda d: [d.line(), d.line()], (50_000, 110), (3_000_000, 4)),
)
# Bound by a Python loop over rows or elements, or by BLAS.
OTHER_PROGRAMS = _by_name(
    Program(implicit.crank_nicolson_1d, lambda d: [d.line()], (5_000, 15), (1_000_000, 1)),
    Program(implicit.adi_2d, lambda d: [d.square()], (10_000, 89), (2_000_000, 7)),
    Program(loops.row_scores, lambda d: [d.square()], (40_000, 17), (4_000_000, 7)),
    Program(loops.seam, lambda d: [d.square()], (60_000, 140), (4_000_000, 25)),
    Program(loops.moving_average, lambda d: [d.line()], (20_000, 15), (2_000_000, 1)),
    Program(learning.transformer, Inputs.tokens_and_weights, (66_000, 85), (4_000_000, 4)),
    Program(
        learning.logistic_regression, lambda d: [d.table(50)], (100_000, 1900), (5_000_000, 59)
    ),
)
PROGRAMS = ARRAY_PROGRAMS | OTHER_PROGRAMS
