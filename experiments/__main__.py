"""Run every experiment that needs neither a download nor a peer."""

import importlib
import time

import jax

from experiments._harness import command_line

GROUPS = {
    "Descent": ["descent_paths", "batch_size", "stuck", "momentum", "momentum_regression"],
    "Batch norm": ["batch_norm", "batch_norm_replaces", "response_norm", "shuffling"],
    "Risk": ["sample_size", "outliers", "zero_one"],
    "Information": ["entropy", "kl_asymmetry", "cross_entropy_and_kl", "temperature", "one_hot"],
    "Fisher": ["score", "cramer_rao", "empirical_fisher"],
    "Regularisers": ["unit_balls", "sparsity", "overfitting", "fractional_pooling"],
    "Uses of the Fisher": ["ewc", "laplace"],
    "Per-example gradients": ["influence", "noise_scale"],
}


def main() -> None:
    options = command_line(__doc__)
    for group, names in GROUPS.items():
        for name in names:
            script, began = importlib.import_module(f"experiments.{name}"), time.perf_counter()
            print(f"\n== {group}: {name}\n{script.__doc__}".rstrip(), flush=True)
            script.main(options)
            print(f"took {time.perf_counter() - began:.0f} s")
            jax.clear_caches()


if __name__ == "__main__":
    main()
