"""What does exactness cost? Value and gradient of two losses on 2048 × 1000 logits, beside optax."""

import functools
from collections.abc import Callable

import jax
import optax

import jaxconcepts as jc
from experiments.benchmarks.timing import take_turns

EXAMPLES, CLASSES = 2048, 1000

Loss = Callable[[jax.Array, jax.Array], jax.Array]


def optax_kl(p_logits: jax.Array, q_logits: jax.Array) -> jax.Array:
    log_p, log_q = jax.nn.log_softmax(p_logits), jax.nn.log_softmax(q_logits)
    return optax.losses.kl_divergence_with_log_targets(log_q, log_p)


def compare(name: str, ours: Loss, theirs: Loss, argnums: tuple[int, ...], *args: jax.Array) -> None:
    def timed(loss: Loss) -> Callable[[], object]:
        return functools.partial(jax.jit(jax.value_and_grad(lambda *a: loss(*a).mean(), argnums)), *args)

    seconds = take_turns({"ours": timed(ours), "optax": timed(theirs)}, rounds=101)
    ours_ms, optax_ms = 1e3 * seconds["ours"], 1e3 * seconds["optax"]
    print(f"{name:34}{ours_ms:9.2f} ms{optax_ms:9.2f} ms{ours_ms / optax_ms:8.2f}")


def main() -> None:
    logits_key, labels_key = jax.random.split(jax.random.key(0))
    p, q = 3 * jax.random.normal(logits_key, (2, EXAMPLES, CLASSES))
    labels = jax.random.randint(labels_key, (EXAMPLES,), 0, CLASSES)
    cross_entropy, kl = jc.losses.softmax_cross_entropy, jc.information.kl_from_logits

    print(f"{'value and gradient':34}{'jaxconcepts':>12}{'optax':>12}{'ratio':>8}")
    labelled = optax.losses.softmax_cross_entropy_with_integer_labels
    compare("cross-entropy, labels", cross_entropy, labelled, (0,), q, labels)
    soft = optax.losses.softmax_cross_entropy
    compare("cross-entropy, probabilities", cross_entropy, soft, (0,), q, jax.nn.softmax(p))
    compare("KL, gradient in q", kl, optax_kl, (1,), p, q)
    compare("KL, gradient in p", kl, optax_kl, (0,), p, q)
    compare("KL, gradient in both", kl, optax_kl, (0, 1), p, q)


if __name__ == "__main__":
    main()
