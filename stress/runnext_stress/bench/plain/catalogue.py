"""The kernels, each with its inputs, its sizes and its kind."""

from collections.abc import Callable
from typing import Any, NamedTuple

from runnext_stress.bench.plain.inputs import Inputs
from runnext_stress.bench.plain.kernels import (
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


class Kernel(NamedTuple):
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


def _by_name(*kernels: Kernel) -> dict[str, Kernel]:
    return {kernel.fn.__name__.replace("_", "-"): kernel for kernel in kernels}


ARRAY_KERNELS = _by_name(
    Kernel(explicit.heat_1d, lambda d: [d.line()], (10_000, 5000), (4_000_000, 5)),
    Kernel(explicit.burgers_1d, lambda d: [d.line()], (5_000, 3900), (2_000_000, 15)),
    Kernel(explicit.wave_2d, lambda d: [d.square(), d.square()], (40_000, 320), (4_000_000, 2)),
    Kernel(explicit.maxwell_2d, lambda d: [d.square()], (60_000, 270), (4_000_000, 6)),
    Kernel(explicit.heat_3d, lambda d: [d.cube()], (64_000, 290), (8_000_000, 2)),
    Kernel(explicit.gray_scott, lambda d: [d.square()], (16_000, 340), (2_000_000, 5)),
    Kernel(implicit.fisher_1d, lambda d: [d.line()], (20_000, 320), (2_000_000, 6)),
    Kernel(implicit.poisson_2d, lambda d: [d.square()], (10_000, 1200), (4_000_000, 7)),
    Kernel(implicit.conjugate_gradient_2d, lambda d: [d.square()], (30_000, 87), (2_000_000, 2)),
    Kernel(implicit.red_black_3d, lambda d: [d.cube()], (33_000, 180), (3_000_000, 2)),
    Kernel(fluids.cavity, lambda d: [d.square()], (16_000, 110), (2_000_000, 2)),
    Kernel(fluids.shallow_water, lambda d: [d.square()], (25_000, 150), (2_000_000, 3)),
    Kernel(fluids.lattice_boltzmann, lambda d: [d.planes(9)], (90_000, 110), (4_000_000, 7)),
    Kernel(images.edges, lambda d: [d.grey()], (65_000, 120), (4_000_000, 3)),
    Kernel(images.blur, lambda d: [d.square().astype("float32")], (100_000, 72), (4_000_000, 2)),
    Kernel(images.denoise, lambda d: [d.square()], (50_000, 190), (4_000_000, 3)),
    Kernel(images.tone_map, lambda d: [d.pixels(3)], (75_000, 120), (6_000_000, 2)),
    Kernel(images.mandelbrot, lambda d: [d.plane(-0.5)], (90_000, 230), (2_000_000, 13)),
    Kernel(images.julia, lambda d: [d.plane(0)], (40_000, 540), (2_000_000, 15)),
    Kernel(pairs.n_body, lambda d: [d.points(3)], (30_000, 150), (3_000_000, 6)),
    Kernel(pairs.kuramoto, lambda d: [d.points(), d.points()], (6_000, 1500), (4_000_000, 8)),
    Kernel(pairs.mean_shift, lambda d: [d.points(), d.points()], (20_000, 760), (4_000_000, 7)),
    Kernel(integers.life, lambda d: [d.grey()], (100_000, 850), (9_000_000, 26)),
    Kernel(integers.collatz, lambda d: [d.integers()], (8_000, 1100), (2_000_000, 14)),
    Kernel(integers.min_hash, lambda d: [d.integers()], (15_000, 1600), (4_000_000, 14)),
    Kernel(monte_carlo.asian_option, lambda d: [d.line()], (10_000, 620), (2_000_000, 10)),
    Kernel(monte_carlo.ising, lambda d: [d.square()], (7_000, 270), (2_000_000, 3)),
    Kernel(monte_carlo.integral, lambda d: [d.line(), d.line()], (50_000, 110), (3_000_000, 4)),
)
# Bound by a Python loop over rows or elements, or by BLAS.
OTHER_KERNELS = _by_name(
    Kernel(implicit.crank_nicolson_1d, lambda d: [d.line()], (5_000, 15), (1_000_000, 1)),
    Kernel(implicit.adi_2d, lambda d: [d.square()], (10_000, 89), (2_000_000, 7)),
    Kernel(loops.row_scores, lambda d: [d.square()], (40_000, 17), (4_000_000, 7)),
    Kernel(loops.seam, lambda d: [d.square()], (60_000, 140), (4_000_000, 25)),
    Kernel(loops.moving_average, lambda d: [d.line()], (20_000, 15), (2_000_000, 1)),
    Kernel(learning.transformer, Inputs.tokens_and_weights, (66_000, 85), (4_000_000, 4)),
    Kernel(learning.logistic_regression, lambda d: [d.table(50)], (100_000, 1900), (5_000_000, 59)),
)
KERNELS = ARRAY_KERNELS | OTHER_KERNELS
