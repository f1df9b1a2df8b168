"""Softmax, entropy and divergences, in nats or, with `base=2`, in bits."""

from jaxconcepts.information._gaussian import gaussian_kl
from jaxconcepts.information._logits import (
    entropy_from_logits,
    js_from_logits,
    kl_from_logits,
    log_softmax,
    softmax,
)
from jaxconcepts.information._probabilities import (
    cross_entropy,
    entropy,
    js_divergence,
    kl_divergence,
    mutual_information,
)

__all__ = [
    "cross_entropy",
    "entropy",
    "entropy_from_logits",
    "gaussian_kl",
    "js_divergence",
    "js_from_logits",
    "kl_divergence",
    "kl_from_logits",
    "log_softmax",
    "mutual_information",
    "softmax",
]
