"""What do the Lp unit balls look like, and which of them make the nearest point sparse?"""

import functools

import jax
import numpy as np

import jaxconcepts as jc
from experiments import _harness as lab

POWERS = [0.5, 1.0, 1.5, 2.0, 4.0, np.inf]
ANGLES = np.linspace(0, 2 * np.pi, 4001)
DIRECTIONS = np.c_[np.cos(ANGLES), np.sin(ANGLES)].round(12)  # Rounding puts the corners exactly on the axes.


def boundary(p: float) -> np.ndarray:
    return DIRECTIONS / np.asarray(jax.vmap(jc.penalties.lp_norm, (0, None))(DIRECTIONS, p))[:, None]


def on_an_axis(edge: np.ndarray, seed: int) -> lab.Results:
    """For random points two units from the origin, how often the ball's nearest point has a zero."""
    angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, 500)
    points = 2 * np.c_[np.cos(angles), np.sin(angles)]
    nearest = edge[np.argmin(np.sum(edge**2, axis=1) - 2 * points @ edge.T, axis=1)]
    return {"%_sparse": 100 * np.mean(np.any(nearest == 0, axis=1))}


def main(options: lab.Options) -> lab.Comparison:
    figure, (balls, shares) = lab.panels("Lp unit balls", 2)
    found = {}
    for p in POWERS:
        edge, name = boundary(p), f"p = {p:g}"
        found[name] = lab.sweep(name, functools.partial(on_an_axis, edge), options.seeds())
        found[name]["area"] = np.sum(edge[:-1] ** 2) * ANGLES[1] / 2
        balls.plot(*edge.T, label=name)
    lab.table("ball", found, "area", "%_sparse")

    balls.set(xlabel="w₁", ylabel="w₂", aspect="equal")
    lab.dots(
        shares,
        lab.column(found, "%_sparse"),
        xlabel="nearest points with a zero (%)",
        title="Seen from two units away",
    )
    balls.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))
