"""Curves with bounds and singular points, against SciPy and lmfit."""

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from jaxconcepts.inference import maximum_likelihood
from jaxconcepts.likelihoods import gaussian

TIMES = np.linspace(0, 4, 30)
SIGNAL = 5 * np.exp(-0.8 * TIMES) - 0.3 + np.random.default_rng(0).normal(0, 0.2, 30)
START = {"height": 1.0, "rate": 0.1, "floor": 1.0}
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def decay(p, t, xp=jnp):
    return p["height"] * xp.exp(-p["rate"] * t) + p["floor"]


def fit_decay(**options):
    return maximum_likelihood(decay, gaussian(), START, (TIMES, SIGNAL), **options)


def peer(**fixed):
    params = lmfit.create_params(
        **START | {name: {"value": value, "vary": False} for name, value in fixed.items()}
    )
    minimizer = lmfit.Minimizer(lambda p: decay(p, TIMES, np) - SIGNAL, params)
    return minimizer, minimizer.least_squares(jac="3-point", **TIGHT)


@pytest.mark.parametrize(
    ("bounds", "name", "value", "error", "word"),
    [
        ((0, None), "floor", 0, np.nan, "at bound"),
        (({"height": 0}, {"rate": 0.5}), "rate", 0.5, np.nan, "at bound"),
        (({"floor": -0.1}, {"floor": -0.1, "rate": None}), "floor", -0.1, 0, "fixed"),
    ],
)
def test_a_parameter_that_a_bound_holds_has_no_error_and_the_others_have_those_given_it(
    bounds, name, value, error, word
):
    fit, want = fit_decay(bounds=bounds), peer(**{name: value})[1].params
    assert fit.converged and fit.params[name] == value and fit.rank == 2 and fit.degrees_of_freedom == 28
    assert fit.at_bound == {key: key == name for key in START} and word in str(fit)
    assert_array_equal([fit.standard_errors[name], fit.p_values()[name]], [error, np.nan])
    assert_array_equal(fit.derived(lambda p: 2 * p[name]).standard_error, error)
    for key in START.keys() - {name}:
        assert_allclose(
            [fit.params[key], fit.standard_errors[key]], [want[key].value, want[key].stderr], 1e-6
        )


def test_many_bounds_give_nonnegative_least_squares():
    rng = np.random.default_rng(0)
    for _ in range(10):
        x, y = rng.normal(size=(60, 12)) + 3 * rng.normal(size=(60, 1)), rng.normal(size=60)
        fit = maximum_likelihood(
            lambda w, x: x @ w, gaussian(), np.ones(12), (x, y + x[:, 0]), bounds=(0, np.inf)
        )
        want = optimize.nnls(x, y + x[:, 0])[0]
        assert fit.converged and (fit.at_bound == (want == 0)).all()
        assert_allclose(fit.params, want, atol=1e-9)


def test_derived_quantities_and_profile_intervals_agree_with_lmfit():
    fit, (minimizer, want) = fit_decay(profile=0.9, bounds=(-10, 10)), peer()
    height, rate = want.uvars["height"], want.uvars["rate"]
    got = fit.derived(
        lambda p: {"area": p["height"] / p["rate"], "times": jnp.log(np.array([2, 10])) / p["rate"]}
    )
    assert_allclose([part["area"] for part in got], [(height / rate).n, (height / rate).s], 1e-6)
    assert_allclose(got.standard_error["times"], np.log([2, 10]) * (1 / rate).s, 1e-6)
    for name, ends in lmfit.conf_interval(minimizer, minimizer.leastsq(), sigmas=[0.9]).items():
        assert_allclose([end[name] for end in fit.profile_intervals], [ends[0][1], ends[2][1]], 1e-4)
    assert "profile" in str(fit)


def test_a_profile_interval_stops_at_a_bound_or_never():
    fit = fit_decay(profile=0.95, bounds=({"floor": -0.25}, None))
    low, high = (end["floor"] for end in fit.profile_intervals)
    rise = peer(floor=float(high))[1].chisqr - peer(floor=float(fit.params["floor"]))[1].chisqr
    assert low == -0.25
    assert_allclose(rise / fit.dispersion, stats.t.ppf(0.975, fit.degrees_of_freedom) ** 2, 1e-5)
    fit = maximum_likelihood(
        lambda p, t: p[0] + p[1] + p[2] * t, gaussian(), np.zeros(3), (TIMES, SIGNAL), profile=0.95
    )
    assert_allclose(fit.profile_intervals, fit.intervals(), 1e-6)


def test_a_search_that_crawls_to_infinity_gives_up_and_says_so():
    """A decay can bend one way only. It nears the best line as its height grows, and never gets there."""
    fit = maximum_likelihood(decay, gaussian(), START, (TIMES, 5 - TIMES - TIMES**2 / 20))
    assert "run off" in fit.reason and fit.steps < 1000 and np.isnan(fit.standard_errors["rate"])
    assert_allclose(-fit.params["height"] * fit.params["rate"], -1.2, 0.01)


SINGULAR = {
    "power": lambda p, x, xp: (p[0] * x) ** p[2] + p[1],
    "stretched": lambda p, x, xp: p[0] * xp.exp(-((x / p[1]) ** p[2])),
    "hill": lambda p, x, xp: p[0] / (1 + (p[1] / x) ** p[2]),
    "log dose": lambda p, x, xp: p[0] / (1 + xp.exp(p[2] * (xp.log(x) - xp.log(p[1])))),
    "root": lambda p, x, xp: p[0] * xp.exp(-xp.sqrt(p[1] * x)) + p[2],
}


@pytest.mark.parametrize("name", SINGULAR)
def test_a_curve_may_be_singular_at_a_dose_of_0(name):
    curve, doses = SINGULAR[name], np.repeat([0, 0.1, 0.3, 1, 3, 10, 30], 3)
    with np.errstate(all="ignore"):
        y = curve([4, 2, 0.7], doses, np) + np.random.default_rng(0).normal(0, 0.1, 21)
        want, covariance = optimize.curve_fit(
            lambda x, *p: curve(p, x, np), doses, y, [3, 1, 0.9], method="trf", jac="3-point", **TIGHT
        )

    def model(p, x):
        return curve(p, x, jnp)

    assert np.isnan(jax.jit(jax.jacfwd(model))(want, doses)).any()
    fit = maximum_likelihood(model, gaussian(), [3, 1, 0.9], (doses, y))
    assert_allclose([fit.params, fit.standard_errors], [want, np.diag(covariance) ** 0.5], 1e-6)
    if name == "hill":
        assert_array_equal(fit.derived(lambda p: model(p, 0.0)), [0, 0])
        robust = maximum_likelihood(model, gaussian(), [3, 1, 0.9], (doses, y), robust=True)
        want = maximum_likelihood(model, gaussian(), [3, 1, 0.9], (doses + 1e-40, y), robust=True)
        assert_allclose(robust.standard_errors, want.standard_errors, 1e-6)
        assert "derivative in" in maximum_likelihood(model, gaussian(), [3, 0, 0.9], (doses + 1, y)).reason


def test_mapped_fits_each_take_their_own_steps():
    rng = np.random.default_rng(0)
    signals = np.float32(SIGNAL * rng.uniform(-1, 1, (300, 1)) ** 3 + rng.normal(0, 0.1, (300, 30)))

    def run(y):
        return maximum_likelihood(
            decay, gaussian(), START, (np.float32(TIMES), y), bounds=({"rate": 0.05}, {"rate": 5})
        )

    fits = jax.jit(jax.vmap(run))(signals)
    assert fits.converged.all() and fits.steps.max() > 2 * fits.steps.min()
    for index in np.argsort(-np.abs(signals[:, 0]))[:200:20]:
        alone = run(signals[index])
        assert abs(fits.params["rate"][index] - alone.params["rate"]) < 0.01 * alone.standard_errors["rate"]
