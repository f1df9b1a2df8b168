"""Why a fit stopped."""

from typing import Any


class Status:
    """The first of a result's three `status` numbers. They are stored, so they never change."""

    CONVERGED, MAX_STEPS, STUCK, UNBOUNDED, NOT_A_MAXIMUM, BAD_ROW, BAD_DERIVATIVE, UNKNOWN = range(8)
    STALLED = 8


_PLAIN = {
    Status.CONVERGED: "converged",
    Status.MAX_STEPS: "max_steps were used up; start nearer, or allow more",
    Status.STUCK: "no step lowers the loss although it has a slope, as at a kink or an edge of the model",
    Status.UNBOUNDED: "the likelihood rises for ever, as with separable classes or a group without counts",
    Status.NOT_A_MAXIMUM: "the slope is 0, but the curvature is not that of a maximum; start elsewhere",
    Status.STALLED: (
        "the loss falls too slowly to reach a minimum within max_steps, as when parameters run off together "
        "because the data lack the model's shape, or at a kink; start elsewhere, or set bounds"
    ),
    Status.UNKNOWN: "the release that made this result kept no reason",
}


def describe(status: Any, parameters: list[str], terms: list[str]) -> str:
    code, term, index = map(int, status)
    if code == Status.BAD_ROW:
        where = (
            "the sum over the rows"
            if index < 0
            else f"row {index}" + (f" of {terms[term]!r}" if terms else "")
        )
        return f"the loss at the start is not finite in {where}; check its values and weight, and the start"
    if code == Status.BAD_DERIVATIVE:
        name = [*parameters, "the dispersion"][min(index, len(parameters))]
        what = "the curvature" if index < 0 else f"the derivative in {name}"
        return f"{what} is NaN or infinite at the start; start elsewhere"
    return _PLAIN[code]
