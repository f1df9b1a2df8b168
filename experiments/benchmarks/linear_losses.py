"""What do the chunked losses save? Value and gradients at GPT-2's vocabulary, beside optax."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxconcepts as jc
from experiments.benchmarks.losses import optax_kl
from experiments.benchmarks.timing import take_turns, working_memory

TOKENS, WIDTH, CLASSES = 4096, 256, 50257

Array = jax.Array


def optax_cross_entropy(features: Array, kernel: Array, labels: Array) -> Array:
    return optax.losses.softmax_cross_entropy_with_integer_labels(features @ kernel, labels).mean()


def optax_distillation(
    teacher_features: Array, teacher_kernel: Array, features: Array, kernel: Array
) -> Array:
    return optax_kl(teacher_features @ teacher_kernel, features @ kernel).mean()


def three_products(features: Array, kernel: Array) -> tuple[Array, Array]:
    """The floor: the logits and both gradients' products, whole, with no loss between them."""
    logits = features @ kernel
    transposed = jax.lax.optimization_barrier(features.T)  # As in the library: faster on CPU.
    return logits @ kernel.T, transposed @ logits


def report(name: str, contenders: dict[str, tuple[Callable[..., Any], tuple[Array, ...]]]) -> None:
    calls = {key: functools.partial(jax.jit(function), *args) for key, (function, args) in contenders.items()}
    seconds = take_turns(calls, rounds=3)
    print(f"\n{name:18}{'seconds':>9}{'ours/this':>11}{'memory':>12}{'at 10× tokens':>15}")
    for key, (function, args) in contenders.items():
        longer = [jax.ShapeDtypeStruct(more_tokens(arg.shape), arg.dtype) for arg in args]
        now, then = (working_memory(function, *arrays) / 1e6 for arrays in (args, longer))
        ratio = seconds["jaxconcepts"] / seconds[key]
        print(f"{key:18}{seconds[key]:9.2f}{ratio:11.2f}{now:9.0f} MB{then:12.0f} MB")
    ours, theirs = (jax.tree.leaves(calls[key]()) for key in ("jaxconcepts", "optax"))
    errors = [jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in zip(ours, theirs, strict=True)]
    print("relative difference of the value and the two gradients:", *(f"{error:.0e}" for error in errors))


def more_tokens(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(10 * size if size == TOKENS else size for size in shape)


def layer(seed: int) -> tuple[Array, Array]:
    features_key, kernel_key = jax.random.split(jax.random.key(seed))
    kernel = jax.random.normal(kernel_key, (WIDTH, CLASSES)) / WIDTH**0.5
    return jax.random.normal(features_key, (TOKENS, WIDTH)), kernel


def cross_entropy() -> None:
    args = *layer(0), jax.random.randint(jax.random.key(2), (TOKENS,), 0, CLASSES)
    contenders = {
        "jaxconcepts": (jax.value_and_grad(jc.risk.linear_cross_entropy, (0, 1)), args),
        "optax": (jax.value_and_grad(optax_cross_entropy, (0, 1)), args),
        "three products": (three_products, args[:2]),
    }
    report("cross-entropy", contenders)


def each_token(name: str = "each token", **options: float) -> None:
    """An objective that is no mean of the tokens' losses."""

    def by_optax(features: Array, kernel: Array, labels: Array) -> Array:
        logits = features @ kernel
        if not options:
            return optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels)
        logits = options["soft_cap"] * jnp.tanh(logits / options["soft_cap"])
        losses = optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses + options["z_loss"] * jax.nn.logsumexp(logits, -1) ** 2

    def orders(loss: Callable[..., Array]) -> Callable[..., Any]:
        return jax.value_and_grad(lambda *args: jnp.sum(jnp.sqrt(loss(*args))), (0, 1))

    args = *layer(0), jax.random.randint(jax.random.key(2), (TOKENS,), 0, CLASSES)
    ours = functools.partial(jc.losses.linear_cross_entropy, **options)
    report(name, {"jaxconcepts": (orders(ours), args), "optax": (orders(by_optax), args)})


def cap_and_z_loss() -> None:
    each_token("cap and z-loss", soft_cap=30.0, z_loss=1e-4)


def distillation() -> None:
    args = *layer(1), *layer(0)
    contenders = {
        "jaxconcepts": (jax.value_and_grad(jc.risk.linear_kl, (2, 3)), args),
        "optax": (jax.value_and_grad(optax_distillation, (2, 3)), args),
    }
    report("KL", contenders)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["cross_entropy", "each_token", "cap_and_z_loss", "distillation"]:
        globals()[part]()
