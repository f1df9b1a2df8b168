"""Checkpoints hold these names, shapes and types. Changing one takes a migration, not a new list."""

import json
import pathlib

import flax.serialization
import flax.traverse_util
import jax
import jax.numpy as jnp
import pytest

import jaxconcepts as jc

FORMATS = pathlib.Path(__file__).with_name("stored_formats.json")
STRUCTURES = ["dense", "diagonal", "kfac", "ekfac"]


def model(params, x):
    return x @ params["w"] + params["b"][None]


def stored(name):
    params, likelihood = {"w": jnp.ones((4, 3)), "b": jnp.ones(3)}, jc.likelihoods.categorical()
    batch = jnp.ones((5, 4)), jnp.zeros(5, int)
    match name.split():
        case ["fisher", structure]:
            return getattr(jc.fisher, structure)(model, likelihood, params, batch)
        case [optimizer, structure]:
            return getattr(jc.optim, optimizer)(model, likelihood, batch, structure=structure).init(params)
        case ["gradient_descent"]:
            return jc.optim.gradient_descent(0.1, momentum=0.9).init(params)
        case ["proximal_gradient"]:
            return jc.optim.proximal_gradient(0.1, lambda x, rate: x).init(params)
        case ["batch_norm"]:
            return jc.layers.batch_norm_init(3)


def format_of(name):
    state = flax.serialization.to_state_dict(jax.eval_shape(lambda: stored(name)))
    entries = flax.traverse_util.flatten_dict(state, sep="/")
    return {
        path: None if leaf is None else f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in entries.items()
    }


NAMES = ["gradient_descent", "proximal_gradient", "batch_norm"] + [
    f"{user} {structure}"
    for user in ("fisher", "natural_gradient", "scale_by_fisher")
    for structure in STRUCTURES
]


@pytest.mark.parametrize("name", NAMES)
def test_format_is_as_released(name):
    assert format_of(name) == json.loads(FORMATS.read_text())[name]
