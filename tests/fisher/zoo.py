"""Small classifiers of every kind. Each gives its model, parameters, inputs and number of layers."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconcepts as jc
from tests.fisher.reference import normal

EXAMPLES, CLASSES = 5, 3
INDEPENDENT, INTERACTING = {}, {}


def register(collection):
    return lambda build: collection.setdefault(build.__name__, build)


def tokens(length, vocabulary=CLASSES):
    return jnp.asarray(np.random.default_rng(0).integers(vocabulary, size=(EXAMPLES, length)))


def shaken(params):
    """Away from the zeros and ones of an initialisation, which would hide mistakes."""
    leaves, treedef = jax.tree.flatten(params)
    return treedef.unflatten(
        leaf + np.asarray(normal(*leaf.shape, seed=i)) / 4 for i, leaf in enumerate(leaves)
    )


def linen(forward, inputs, **kwargs):
    module = type("Model", (nn.Module,), {"__call__": nn.compact(lambda self, x: forward(x))})()
    variables = jax.jit(module.init)(jax.random.key(0), inputs)

    def model(params, x):
        return module.apply({**variables, "params": params}, x, mutable=["batch_stats"], **kwargs)[0]

    return model, shaken(variables["params"]), inputs


def equinox(modules, forward, inputs):
    params, static = eqx.partition(modules, eqx.is_inexact_array)
    return lambda params, x: jax.vmap(lambda x: forward(eqx.combine(params, static), x))(x), params, inputs


def head(x):
    return nn.Dense(CLASSES)(x.reshape(len(x), -1))


def resnet(training):
    def forward(x):
        y = nn.relu(nn.BatchNorm(not training)(nn.Conv(2, (3, 3), use_bias=False)(x)))
        y = nn.BatchNorm(not training)(nn.Conv(2, (3, 3), use_bias=False)(y))
        return head(nn.avg_pool(nn.relu(x + y), (2, 2), (2, 2)))

    return *linen(forward, normal(EXAMPLES, 4, 4, 2)), 3


@register(INDEPENDENT)
def operand_orders():
    def model(p, x):
        x = jax.jit(lambda w: jnp.tanh(x @ w.T))(p["transposed"])
        x = jnp.tanh(jnp.einsum("hio,bi->obh", p["heads"], x))
        x = jnp.tanh(jnp.einsum("obh,hoc->bhc", x, p["batched"]))
        return (p["flat"].reshape(CLASSES, 4) @ x.reshape(len(x), 4).T).T

    shapes = {"transposed": (5, 4), "heads": (2, 5, 3), "batched": (2, 3, 2), "flat": (12,)}
    return model, {name: normal(*shape) for name, shape in shapes.items()}, normal(EXAMPLES, 4), 4


@register(INDEPENDENT)
def convolutions():
    def forward(x):
        x = nn.tanh(nn.Conv(4, (2, 1, 2), strides=(1, 1, 2))(x)).reshape(len(x), 4, 3, 4)
        x = nn.tanh(nn.Conv(6, (2, 2), kernel_dilation=(2, 1), feature_group_count=2, padding="VALID")(x))
        x = nn.tanh(nn.ConvTranspose(2, (3, 2), strides=(2, 2), transpose_kernel=True)(x))
        x = nn.max_pool(x, (2, 1), (2, 1)).reshape(len(x), -1, 2)
        return head(nn.Conv(2, (3,), strides=2, feature_group_count=2, padding="CIRCULAR")(x))

    return *linen(forward, normal(EXAMPLES, 2, 2, 5, 2)), 5


@register(INDEPENDENT)
def tied_transformer():
    def forward(ids):
        embed = nn.Embed(CLASSES, 4)
        x = embed(ids) + nn.Embed(4, 4)(jnp.arange(4))[None]
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(ids))
        return embed.attend(x + nn.Dense(4)(nn.gelu(nn.Dense(5)(x))))

    return *linen(forward, tokens(4)), 8


@register(INDEPENDENT)
def lstm():
    return *linen(lambda x: head(nn.RNN(nn.LSTMCell(2, param_dtype=float))(x)), normal(EXAMPLES, 3, 2)), 9


@register(INDEPENDENT)
def scan_over_layers_with_remat():
    def model(p, x):
        @jax.checkpoint
        def layer(x, own):
            inner = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w.T), None), x, own["nested"], reverse=True)[0]
            return jax.nn.relu(inner @ p["shared"] + own["bias"][None]) + x, None

        return jax.lax.scan(layer, x, p["stack"])[0]

    stack = {"nested": normal(2, 3, 3, 3) / 2, "bias": normal(2, 3)}
    return model, {"stack": stack, "shared": normal(3, 3)}, normal(EXAMPLES, 3), 2


@register(INDEPENDENT)
def resnet_in_evaluation():
    return resnet(training=False)


@register(INDEPENDENT)
def equinox_modules():
    key = jax.random.key(0)
    modules = (
        eqx.nn.Embedding(6, 4, key=key),
        eqx.nn.Conv1d(4, 2, 2, key=key),
        eqx.nn.ConvTranspose1d(2, 2, 2, stride=2, key=key),
        eqx.nn.MLP(12, CLASSES, 3, 1, jax.nn.gelu, key=key),
    )

    def forward(modules, ids):
        embedding, convolution, transposed, mlp = modules
        return mlp(transposed(jnp.tanh(convolution(jax.vmap(embedding)(ids).T))).ravel())

    return *equinox(modules, forward, tokens(4, 6)), 5


@register(INDEPENDENT)
def nnx_modules():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Embed(4, 3, param_dtype=float, rngs=rngs),
        nnx.Conv(3, 3, 2, rngs=rngs),
        nnx.LayerNorm(3, rngs=rngs),
    )
    graph, params = nnx.split(nnx.Sequential(*layers, nnx.gelu, nnx.Linear(3, CLASSES, rngs=rngs)))
    return lambda params, x: nnx.merge(graph, params)(x), shaken(params), tokens(3, 4), 3


@register(INDEPENDENT)
def custom_derivatives():
    # Neither rule is the function's true derivative, so losing one would show.
    backward, forward = jax.custom_vjp(lambda x: jnp.round(x)), jax.custom_jvp(lambda x: jnp.sign(x))
    backward.defvjp(lambda x: (jnp.round(x), x), lambda x, cotangent: (jnp.cos(x) * cotangent,))
    forward.defjvps(lambda tangent, _, x: tangent / (1 + x**2))

    def model(p, x):
        return forward(backward(x @ p[0]) @ forward(p[1]) + 0.5) @ p[2]

    return model, (normal(4, 5), normal(5, 4), normal(4, CLASSES)), normal(EXAMPLES, 4), 2


@register(INDEPENDENT)
def weights_used_in_other_ways():
    def model(p, x):
        x = jnp.tanh(x @ p["also_summed"] + p["also_summed"].sum())
        x = jnp.tanh(x @ p["sliced"][:4] @ jax.lax.stop_gradient(p["stopped"]))
        x = jnp.tanh(x @ p["both_ways"]) @ p["both_ways"].T
        x = jax.lax.cond(p["stopped"][0, 0] > -9, lambda: x @ p["in_cond"], lambda: x)
        return jnp.tanh(x @ p["squared"]) @ (p["squared"] @ p["low_rank"])

    shapes = {
        "also_summed": (4, 4),
        "sliced": (6, 4),
        "stopped": (4, 4),
        "both_ways": (4, 2),
        "in_cond": (4, 4),
    }
    shapes |= {"squared": (4, 4), "low_rank": (4, CLASSES), "unused": (2, 2), "empty": (0, 2)}
    params = {name: normal(*shape, seed=len(name)) / 2 for name, shape in shapes.items()}
    return model, params | {"none": None}, normal(EXAMPLES, 4), 1


@register(INDEPENDENT)
def bare_leaf_and_repeated_tokens():
    def model(table, inputs):
        return jnp.tanh(table[inputs["ids"]]).sum(1) * jnp.take(table, inputs["ids"][:, 0] - 2, axis=0)

    return model, normal(4, CLASSES), {"ids": tokens(6, 4)}, 1


@register(INDEPENDENT)
def independent_without_proof():
    def model(w, inputs):
        x, last = inputs
        return jnp.tanh(x @ w)[jnp.arange(len(x)), last]

    return model, normal(4, CLASSES), (normal(EXAMPLES, 3, 4), tokens(1)[:, 0]), 1


@register(INDEPENDENT)
def mixture_of_experts():
    def model(p, x):
        expert = jnp.argmax(x @ p["router"], -1)
        order = jnp.argsort(expert)
        sizes = jnp.bincount(expert, length=2).astype(jnp.int32)
        return jnp.tanh(jax.lax.ragged_dot(x[order], p["experts"], sizes))[jnp.argsort(order)]

    def masked(p, x):
        return jnp.tanh(
            jnp.einsum("be,bi,eio->bo", jax.nn.one_hot(jnp.argmax(x @ p["router"], -1), 2), x, p["experts"])
        )

    model.twin = masked  # `jacrev` cannot take `ragged_dot`.
    return model, {"router": normal(4, 2), "experts": normal(2, 4, CLASSES)}, normal(EXAMPLES, 4), 2


@register(INDEPENDENT)
def wide_layers_with_few_rows():
    def model(p, ids):
        hidden = jnp.tanh(jnp.tanh(p["table"][ids] @ p["shared"]) @ p["shared"])
        return (hidden @ p["table"].T)[..., :CLASSES]

    return model, {"table": normal(10, 9) / 2, "shared": normal(9, 9) / 3}, tokens(2, 4), 2


@register(INTERACTING)
def resnet_in_training():
    return resnet(training=True)


@register(INTERACTING)
def dropout():
    def forward(x):
        return head(nn.Dropout(0.5, deterministic=False)(nn.tanh(nn.Dense(6)(x))))

    return *linen(forward, normal(EXAMPLES, 4), rngs={"dropout": jax.random.key(1)}), 2


@register(INTERACTING)
def own_batch_norm():
    norm, state = jc.layers.batch_norm_init(4)

    def model(p, x):
        return jnp.tanh(jc.layers.batch_norm(x @ p["first"], p["norm"], state, training=True)[0]) @ p["last"]

    return model, {"first": normal(2, 4), "norm": norm, "last": normal(4, CLASSES)}, normal(EXAMPLES, 2), 2


@register(INTERACTING)
def interacting_only_in_the_gradient():
    def model(p, x):
        logits = x @ p["w"]
        return logits + p["gate"] * logits.mean(0, keepdims=True)

    return model, {"w": normal(4, CLASSES), "gate": jnp.zeros(())}, normal(EXAMPLES, 4), 1
