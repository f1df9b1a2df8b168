import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxconcepts.optim import multi_step_schedule


@pytest.mark.parametrize(
    "milestones", [[], [2, 2, 4], [4, 0, 1], np.array([1.0, 3.0]), range(1, 9, 2), [10**12]]
)
def test_rate_is_cut_once_for_each_milestone_reached(milestones):
    want = [2 * 0.5 ** sum(epoch <= step // 3 for epoch in milestones) for step in range(20)]
    assert_allclose(
        multi_step_schedule(2, milestones, 0.5, steps_per_epoch=3)(np.arange(20)), want, rtol=1e-6
    )


def test_epoch_may_be_a_fraction_of_steps():
    assert_allclose(multi_step_schedule(1, [50], steps_per_epoch=110 / 100)([54, 55]), [1, 0.1])


def test_cuts_multiply_a_warm_up():
    schedule = multi_step_schedule(optax.linear_schedule(0, 1, 4), [3], steps_per_epoch=1)
    assert_allclose([schedule(step) for step in range(6)], [0, 0.25, 0.5, 0.075, 0.1, 0.1], rtol=1e-6)


@pytest.mark.parametrize(
    "bad",
    [{"milestones": [-1]}, {"milestones": [0.5]}, {"milestones": 3}, {"gamma": -1}, {"steps_per_epoch": 0}],
)
def test_bad_option_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        multi_step_schedule(1.0, **{"milestones": [1], "steps_per_epoch": 1} | bad)
