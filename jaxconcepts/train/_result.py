"""What a run hands back, and users store."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxconcepts._core import Array, PyTree


class Position(NamedTuple):
    """How far a run has come, over all the calls that made it.

    Attributes:
        step: The steps taken, which is also the number of batches trained on.
        epoch: The passes over the data completed; a dictionary, if `batch_size` is one. A stream counts none.
        offset: The examples used of the present epoch, likewise.
        key_data: The seed of all shuffles and step keys, or `None` if the run has no key.
    """

    step: Array
    epoch: PyTree
    offset: PyTree
    key_data: Array | None


class FitResult(NamedTuple):
    """What `fit` returns, what its callback gets, and what it resumes from.

    Attributes:
        params: The parameters after `steps` steps.
        losses: Each step's loss on its batch, before its update. It has the length asked for, and is NaN
            from `steps` on.
        steps: The steps taken in this call.
        converged: Whether the loss on all the data reached `target_loss`.
        diverged: Whether a loss, a gradient or an update that was not finite stopped the run.
        model_state: The model's state, or `None`.
        opt_state: The optimizer's state.
        position: The place in the streams of batches and keys.
        metrics: The objective's metrics as floats, stacked over the steps as `losses` is, or `None`.
        bad_batch: Whether the batch that stopped the run fails at the starting parameters too, so that the
            optimizer is not at fault.
    """

    params: PyTree
    losses: Array
    steps: Array
    converged: Array
    diverged: Array
    model_state: PyTree
    opt_state: optax.OptState
    position: Position
    metrics: PyTree
    bad_batch: Array

    def _migrate(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Release 0.1.0 had no metrics, and blamed no batch."""
        return {"bad_batch": np.zeros_like(stored["diverged"])} | stored

    def _template_for(self, stored: dict[str, Any]) -> "FitResult":
        """The history is the stored run's: a template has another length, and may not know the metrics."""

        def like(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(np.shape(leaf), self.losses.dtype)

        losses: Any = like(stored.get("losses"))
        metrics = jax.tree.map(like, stored.get("metrics"))
        if metrics is not None and self.metrics is not None:
            axis = self.losses.ndim - 1  # Any before it come from `vmap`.

            def lengthened(leaf: Any) -> jax.ShapeDtypeStruct:
                return jax.ShapeDtypeStruct(losses.shape + leaf.shape[axis + 1 :], leaf.dtype)

            metrics = jax.tree.map(lengthened, self.metrics)
        return self._replace(losses=losses, metrics=metrics)
