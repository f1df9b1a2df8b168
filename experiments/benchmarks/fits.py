"""How fast are maximum-likelihood fits beside glum and SciPy, in how much memory, and do intervals cover?"""

import functools
import pathlib
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

import jaxconcepts as jc
from experiments.benchmarks.timing import status, take_turns
from jaxconcepts import likelihoods
from jaxconcepts.inference import fit_density, maximum_likelihood

RNG = np.random.default_rng(0)
TRIALS = 12

# The likelihood that is fitted, and NumPy's draw of targets from the outputs.
FAMILIES: dict[str, tuple[Any, Callable[[np.ndarray], np.ndarray]]] = {
    "gaussian": (likelihoods.gaussian(), lambda z: RNG.normal(z, 0.3)),
    "bernoulli": (likelihoods.bernoulli(), lambda z: RNG.binomial(1, special.expit(z))),
    "binomial": (likelihoods.binomial(TRIALS), lambda z: RNG.binomial(TRIALS, special.expit(z))),
    "poisson": (likelihoods.poisson(), lambda z: RNG.poisson(np.exp(z))),
    "gamma": (likelihoods.gamma(), lambda z: RNG.gamma(4, np.exp(z) / 4)),
    "negative_binomial": (
        likelihoods.negative_binomial(),
        lambda z: RNG.poisson(RNG.gamma(2, np.exp(z) / 2)),
    ),
    "student_t": (likelihoods.student_t(4, 0.5), lambda z: z + 0.5 * RNG.standard_t(4, z.shape)),
}


def linear(w: Any, x: Any) -> Any:
    return x @ w


def regression_data(family: str, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    x = RNG.normal(size=(rows, columns))
    x += RNG.normal(size=(rows, 1))
    return x, np.float64(FAMILIES[family][1](x @ RNG.normal(size=columns) / (2 * columns**0.5)))


def regress(family: str, x: np.ndarray, y: np.ndarray, **options: Any) -> jc.inference.Estimate:
    return maximum_likelihood(linear, FAMILIES[family][0], np.zeros(x.shape[1]), (x, y), **options)


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def in_a_new_process(*arguments: Any) -> None:
    subprocess.run([sys.executable, "-m", __spec__.name, *map(str, arguments)], check=True)


def large_fit(family: str, rows: str, columns: str) -> None:
    from glum import GeneralizedLinearRegressor

    x, y = regression_data(family, int(rows), int(columns))
    name = {"gaussian": "normal", "bernoulli": "binomial"}.get(family, family)
    known = None if FAMILIES[family][0].unknown_dispersion else 1.0

    def glum() -> np.ndarray:
        peer = GeneralizedLinearRegressor(family=name, alpha=0, fit_intercept=False, gradient_tol=1e-8)
        return peer.fit(x, y).std_errors(x, y, robust=False, dispersion=known, expected_information=True)

    (first, fit), (again, _) = (timed(lambda: regress(family, x, y)) for _ in range(2))
    peer, errors = timed(glum)
    np.testing.assert_allclose(fit.standard_errors, errors, rtol=1e-3)
    print(f"{family:12}{rows:>9} × {columns:4}{first:8.2f} s{again:8.2f} s{peer:8.2f} s{peer / first:8.2f}")


def large() -> None:
    print(f"{'':28}{'first call':>10}{'again':>10}{'glum':>10}{'ratio':>8}", flush=True)
    in_a_new_process("large_fit", "bernoulli", 1_000_000, 50)
    in_a_new_process("large_fit", "poisson", 200_000, 200)
    in_a_new_process("large_fit", "gamma", 4_000_000, 10)
    in_a_new_process("large_fit", "gaussian", 1_000_000, 50)


def small_fit(family: str) -> None:
    x, y = regression_data(family, 200, 5)
    first, *again = (timed(lambda: regress(family, x, y))[0] for _ in range(22))
    print(f"{family:20}{first:8.2f} s{1e3 * np.median(again):7.1f} ms")


def small() -> None:
    print(f"\n{'200 × 5':20}{'first call':>10}{'again':>10}", flush=True)
    for family in FAMILIES:
        in_a_new_process("small_fit", family)


def decay(p: Any, t: Any, xp: Any = jnp) -> Any:
    return p[0] * xp.exp(-p[1] * t) + p[2]


def decay_slopes(p: Any, t: np.ndarray) -> np.ndarray:
    fall = np.exp(-p[1] * t)
    return np.stack([fall, -p[0] * t * fall, np.ones_like(t)], 1)


def peak(p: Any, t: Any, xp: Any = jnp) -> Any:
    return p[0] * xp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) + p[3]


def peak_slopes(p: Any, t: np.ndarray) -> np.ndarray:
    z = (t - p[1]) / p[2]
    bell = np.exp(-(z**2) / 2)
    return np.stack([bell, p[0] * bell * z / p[2], p[0] * bell * z**2 / p[2], np.ones_like(t)], 1)


def curves_of(curve: Any, slopes: Any, typical: list[float], points: int, count: int = 10_000) -> None:
    """Every tenth curve is pure noise, and often has no best fit."""
    t, start = np.linspace(0, 4, points), np.array(typical)
    truth = start * RNG.uniform(0.7, 1.3, (count, len(start)))
    real = np.arange(count) % 10 > 0
    signals = real[:, None] * curve(truth.T[..., None], t, np) + RNG.normal(0, 0.1, (count, points))

    def by_scipy(y: np.ndarray, jac: Any) -> np.ndarray:
        try:
            params, covariance = optimize.curve_fit(
                lambda t, *p: curve(p, t, np), t, y, start, jac=jac, check_finite=False
            )
        except RuntimeError:
            return np.full((2, len(start)), np.nan)
        return np.stack([params, np.sqrt(np.diag(covariance))])

    def loop(jac: Any = lambda t, *p: slopes(p, t)) -> np.ndarray:
        """A loop's time is in proportion to its length, so it gets a fifth of the curves."""
        with warnings.catch_warnings(action="ignore"):
            return np.stack([by_scipy(y, jac) for y in signals[: count // 5]], 1)

    theirs, real = loop(), real[: count // 5]
    for dtype in (np.float64, np.float32):
        with jax.enable_x64(dtype == np.float64):
            fit = jax.jit(
                jax.vmap(lambda y: maximum_likelihood(curve, likelihoods.gaussian(), start, (t, y)))
            )
            first, fits = timed(ours := functools.partial(fit, dtype(signals)))
            times = take_turns({"ours": ours, "plain": lambda: loop(None), "jacobian": loop}, rounds=3)
        fits, again = jax.tree.map(lambda leaf: np.asarray(leaf)[: count // 5], fits), times["ours"]
        gaps = np.abs(np.abs(fits.params) - np.abs(theirs[0]))  # A width may take either sign.
        assert np.max(gaps[real] / theirs[1][real]) < 0.01
        np.testing.assert_allclose(fits.standard_errors[real], theirs[1][real], rtol=0.01)
        print(
            f"{curve.__name__:6}{dtype.__name__:8}{first - again:8.1f} s{again:8.2f} s"
            f"{5 * times['plain'] / again:10.1f}{5 * times['jacobian'] / again:16.1f}",
            flush=True,
        )


def curves() -> None:
    print(f"\n{'10,000 curves':14}{'compiling':>10}{'fitting':>10}{'× SciPy':>10}{'with Jacobian':>16}")
    curves_of(decay, decay_slopes, [3, 1, 0.5], 40)
    curves_of(peak, peak_slopes, [2, 2, 0.5, 0.5], 100)


def memory() -> None:
    print("\nrows × 20, robust Poisson regression: the data, and the most memory beyond them")
    for rows in (100_000, 1_000_000, 10_000_000):
        x, y = regression_data("poisson", rows, 20)
        regress("poisson", x[:100_000], y[:100_000], robust=True)  # The compiler's memory is not the fit's.
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        before = status("VmRSS")
        assert regress("poisson", x, y, robust=True).converged
        print(f"{rows:12,}{(x.nbytes + y.nbytes) / 2**20:8.0f} MiB{status('VmHWM') - before:8.0f} MiB")


def covered(name: str, fit: Callable[[Any], jc.inference.Estimate], samples: Any, truth: Any) -> None:
    """A fit that does not converge has no interval, and counts as a miss."""
    fits = jax.jit(jax.vmap(fit))(np.float64(samples))
    low, high = fits.profile_intervals or fits.intervals()
    shares = np.mean((low <= truth) & (truth <= high), 0)
    print(f"{name:48}{shares.min():7.1%} to {shares.max():.1%}", flush=True)


def coverage(count: int = 4_000) -> None:
    print(f"\n95% intervals in {count:,} samples: the least and the most covered parameter")
    jax.config.update("jax_enable_x64", True)
    truth = np.array([1.0, 0.5, -0.3])

    def design(rows: int) -> tuple[np.ndarray, np.ndarray]:
        x = np.c_[np.ones(rows), RNG.normal(size=(rows, 2))]
        return x, np.tile(x @ truth, (count, 1))

    for family, rows in [("gaussian", 5), ("gamma", 12), *((family, 200) for family in FAMILIES)]:
        x, outputs = design(rows)
        samples = FAMILIES[family][1](outputs)
        covered(f"{family}, {rows} rows", lambda y: regress(family, x, y), samples, truth)  # noqa: B023

    (x, outputs), std = design(8), RNG.uniform(0.1, 2, 8)
    covered(
        "a std for each of 8 rows",
        lambda y: maximum_likelihood(linear, likelihoods.gaussian(std), np.zeros(3), (x, y)),
        RNG.normal(outputs, std),
        truth,
    )

    (x, outputs), labels = design(400), np.arange(400) % 50
    counts = FAMILIES["negative_binomial"][1](outputs)
    covered("overdispersed counts as poisson", lambda y: regress("poisson", x, y), counts, truth)
    covered("the same, robust", lambda y: regress("poisson", x, y, robust=True), counts, truth)
    grouped = RNG.normal(outputs) + RNG.normal(size=(count, 50))[:, labels]
    covered("50 groups of 8 as gaussian", lambda y: regress("gaussian", x, y), grouped, truth)
    covered("the same, clustered", lambda y: regress("gaussian", x, y, clusters=labels), grouped, truth)

    def log_prob(p: Any, sample: Any) -> Any:
        return jax.scipy.stats.gamma.logpdf(sample, p[0], scale=p[1])

    samples, truth = RNG.gamma(3, 2, (count, 40)), np.array([3, 2])
    covered("a gamma density, 40 samples", lambda x: fit_density(log_prob, np.ones(2), x), samples, truth)
    covered("the same, profile", lambda x: fit_density(log_prob, np.ones(2), x, profile=0.95), samples, truth)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        globals()[sys.argv[1]](*sys.argv[2:])
    else:
        for part in ("large", "small", "curves", "memory", "coverage"):
            in_a_new_process(part)
