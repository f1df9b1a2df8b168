"""Is single-sample descent more sensitive to the rate and the start, and more often stuck?

Eight tanh units fit three sunspot cycles. A run is stuck if it ends with over a tenth of the variance
unexplained, and a rate works if a quarter of the runs are not stuck. The rate is chosen on one set of starts
and judged on another.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from statsmodels.datasets import sunspots

import jaxconcepts as jc
from experiments import _harness as lab

YEARS, UNITS, STUCK = 32, 8, 0.1
RATES = [0.002, 0.005, 0.012, 0.03, 0.08, 0.2, 0.5]


def load() -> tuple[np.ndarray, np.ndarray]:
    activity = sunspots.load().data["SUNACTIVITY"].to_numpy()[255 : 255 + YEARS]  # From 1955 on.
    return np.linspace(-3, 3, YEARS), (activity - activity.mean()) / activity.std()


def unexplained(params: jax.Array, batch: tuple) -> jax.Array:
    (slopes, centres, heights), (x, y) = params, batch
    predictions = jnp.tanh(slopes[None] * (x[:, None] - centres[None])) @ heights
    return jc.risk.empirical(jc.losses.squared_error(predictions, y))


@functools.partial(jax.jit, static_argnames=["batch_size", "steps"])
def descend(
    starts: jax.Array, data: tuple, rate: float, *, batch_size: int | None, steps: int
) -> lab.Results:
    # Two late cuts of the rate calm the noise, which would otherwise count as being stuck.
    optimizer = jc.optim.gradient_descent(
        jc.optim.multi_step_schedule(rate, [8, 9], steps_per_epoch=steps / 10)
    )

    def final_loss(start: jax.Array) -> jax.Array:
        key = jax.random.key(jnp.int32(1e6 * start[1, 0]))
        fit = jc.train.fit(unexplained, start, optimizer, data, steps=steps, batch_size=batch_size, key=key)
        return jnp.where(fit.diverged, 1, jnp.minimum(unexplained(fit.params, data), 1))

    tuning, judged = jnp.split(jax.vmap(final_loss)(starts), 2)
    return {"tuning_loss": tuning, "loss": judged}


def main(options: lab.Options) -> lab.Comparison:
    steps, count = options.pick((1500, 20), (200, 4))
    rng, data = np.random.default_rng(options.seed), load()
    starts = rng.normal(size=(2 * count, 3, UNITS)) * np.array([[1.0], [1.5], [0.3]])
    contenders = {
        "full batch": (None, steps),
        "single, as many steps": (1, steps),
        "single, as many examples": (1, steps * YEARS),
    }
    found = {}
    for name, (batch_size, length) in contenders.items():
        run = functools.partial(descend, starts, data, batch_size=batch_size, steps=length)
        runs = lab.sweep(name, run, RATES)
        found[name] = chosen = lab.best(runs, RATES, by="tuning_loss")
        chosen |= {"rate": chosen["setting"], "by_rate": runs["loss"].T, "stuck": chosen["loss"] > STUCK}
        chosen["%_stuck"] = 100 * chosen["stuck"].mean()
        chosen["rates_that_work"] = int(np.sum(np.mean(runs["loss"] <= STUCK, axis=1) >= 0.25))
    lab.table("descent", found, "rate", "loss", "%_stuck", "rates_that_work")
    full, *singles = found.values()
    for budget, single in zip(["steps", "examples"], singles, strict=True):
        print(f"With as many {budget} as full descent, is single-sample descent")
        lab.answer("  good at fewer rates?", single["rates_that_work"] < full["rates_that_work"])
        lab.answer("  half again as spread over the starts?", single["loss"].std() > 1.5 * full["loss"].std())
        lab.answer("  more often stuck?", lab.clearly_below(full["stuck"], single["stuck"]))

    figure, (rates, ends) = lab.panels(f"Eight tanh units on three sunspot cycles, from {count} starts", 2)
    label = "unexplained variance (1 if diverged)"
    lab.bands(
        rates, RATES, lab.column(found, "by_rate"), xscale="log", yscale="log", xlabel="rate", ylabel=label
    )
    rates.legend(fontsize="small", loc="lower right")
    lab.dots(
        ends, lab.column(found, "loss"), xlabel="unexplained variance", title="Each start, at the best rate"
    )
    ends.axvline(STUCK, color="k", linestyle=":", label="stuck beyond")
    ends.legend(fontsize="small")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))
