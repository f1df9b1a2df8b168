"""The Fisher information of a model, in each structure."""

from typing import Any

from jaxconcepts._core import Array, AxisName, Batch, Model, PyTree
from jaxconcepts.fisher import _compiled
from jaxconcepts.fisher._compiled import FisherOptions
from jaxconcepts.fisher._factors import MAX_FACTOR
from jaxconcepts.likelihoods import Likelihood
from jaxconcepts.matrices import Dense, Diagonal, EigenKronecker, Kronecker, LowRank, Operator


def dense(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    kind: str = "exact",
    key: Array | None = None,
    mask: Any = None,
    pool_heads: bool = False,
    chunk_size: int | None = None,
    num_samples: int = 1,
    axis_name: AxisName = None,
) -> Dense:
    """The whole Fisher matrix `Σ w·JᵀF_out J / Σ w`, for at most 32,768 parameters.

    Args:
        model: `model(params, inputs) -> outputs`, a pure function with examples along axis 0. It may have
            several outputs, or be a dictionary of terms.
        likelihood: The distribution of a target given its outputs.
        params: A pytree of arrays.
        batch: `(inputs, targets)` or `(inputs, targets, weights)`. Only `"empirical"` reads the targets.
        kind: `"exact"` takes a backward pass for each output of an example, at most 4,096. `"sampled"` is
            unbiased for it, from targets drawn from the model. `"empirical"` is another matrix: the mean
            outer product of the examples' gradients at the given targets. `"probed"` is unbiased too, from
            the exact directions with random signs.
        key: For `"sampled"` and `"probed"`.
        mask: As in optax, the leaves that count. The others are frozen, cost nothing, and are `None` in
            results.
        pool_heads: With several outputs, add their total information instead of their means.
        chunk_size: How many examples to take at once. The default keeps a chunk within 64 MiB on a CPU, and
            2 GiB on an accelerator.
        num_samples: Draws for each example, for those two.
        axis_name: Under `shard_map`, the axis over which the batch is split.

    Examples:
        >>> batch = np.array([[1.0, 0.0], [1.0, 2.0]]), None
        >>> matrix = jc.fisher.dense(lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros(2), batch)
        >>> print(matrix.to_dense())
        [[1. 1.]
         [1. 2.]]
    """
    options = FisherOptions(kind, mask, pool_heads, chunk_size, num_samples, axis_name)
    return _compiled.dense((model, likelihood, params, batch), key, options)


def operator(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    kind: str = "exact",
    key: Array | None = None,
    mask: Any = None,
    pool_heads: bool = False,
    chunk_size: int | None = None,
    num_samples: int = 1,
    axis_name: AxisName = None,
) -> Operator:
    """The Fisher matrix as products with vectors, for any number of parameters and outputs.

    The arguments are those of `dense`.

    Examples:
        >>> batch = np.array([[1.0, 0.0], [1.0, 2.0]]), None
        >>> matrix = jc.fisher.operator(lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros(2), batch)
        >>> print(matrix.matvec([1.0, 1.0]))
        [2. 3.]
    """
    options = FisherOptions(kind, mask, pool_heads, chunk_size, num_samples, axis_name)
    return _compiled.operator(model, likelihood, params, batch, key, options.checked(params, key))


def low_rank(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    kind: str = "exact",
    key: Array | None = None,
    mask: Any = None,
    pool_heads: bool = False,
    chunk_size: int | None = None,
    num_samples: int = 1,
    axis_name: AxisName = None,
) -> LowRank:
    """The whole Fisher matrix as its rows `F_out^½ J`, for fewer outputs in the batch than parameters.

    The arguments are those of `dense`. It holds at most 32,768 rows, and 2³¹ numbers in all.

    Examples:
        >>> batch = np.array([[1.0, 2.0, 2.0]]), None
        >>> matrix = jc.fisher.low_rank(lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros(3), batch)
        >>> print(matrix.rows, matrix.eigenvalues())
        [[1. 2. 2.]] [9. 0. 0.]
    """
    options = FisherOptions(kind, mask, pool_heads, chunk_size, num_samples, axis_name)
    return _compiled.low_rank((model, likelihood, params, batch), key, options)


def diagonal(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    kind: str = "exact",
    key: Array | None = None,
    mask: Any = None,
    pool_heads: bool = False,
    chunk_size: int | None = None,
    num_samples: int = 1,
    axis_name: AxisName = None,
) -> Diagonal:
    """The diagonal of the Fisher matrix: exact for any model, and fast where `explain` finds layers.

    The arguments are those of `dense`. A model whose examples interact needs a random `kind`.

    Examples:
        >>> batch = np.array([[1.0, 0.0], [1.0, 2.0]]), None
        >>> matrix = jc.fisher.diagonal(lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros(2), batch)
        >>> print(matrix.diagonal())
        [1. 2.]
    """
    options = FisherOptions(kind, mask, pool_heads, chunk_size, num_samples, axis_name)
    return _compiled.diagonal((model, likelihood, params, batch), key, options)


def kfac(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    kind: str = "exact",
    key: Array | None = None,
    mask: Any = None,
    pool_heads: bool = False,
    chunk_size: int | None = None,
    num_samples: int = 1,
    axis_name: AxisName = None,
    max_factor: int = MAX_FACTOR,
) -> Kronecker:
    """K-FAC (Martens and Grosse, 2015): `E[a aᵀ] ⊗ E[Σ g gᵀ]` for each layer, the diagonal elsewhere.

    `a` is a row of the layer's inputs and `g` the cotangent of its outputs, pooled over positions and uses.
    The arguments are those of `dense`, and an axis wider than `max_factor` gets a diagonal factor.
    A model whose examples interact needs a random `kind`.

    Examples:
        >>> batch = np.array([[1.0, 0.0], [1.0, 2.0]]), None
        >>> matrix = jc.fisher.kfac(lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros((2, 3)), batch)
        >>> print(f"{matrix.trace():.1f}")
        9.0
    """
    options = FisherOptions(kind, mask, pool_heads, chunk_size, num_samples, axis_name, max_factor)
    return _compiled.kfac((model, likelihood, params, batch), key, options)


def ekfac(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    kind: str = "exact",
    key: Array | None = None,
    mask: Any = None,
    pool_heads: bool = False,
    chunk_size: int | None = None,
    num_samples: int = 1,
    axis_name: AxisName = None,
    max_factor: int = MAX_FACTOR,
    basis: Kronecker | EigenKronecker | None = None,
) -> EigenKronecker:
    """EKFAC (George et al., 2018): the Fisher's exact diagonal in the eigenbasis of K-FAC.

    It keeps the exact trace, and is never further from the Fisher than K-FAC in the Frobenius norm.
    The arguments are those of `kfac`. Given a `basis`, an earlier result of `kfac` or `ekfac`, it takes
    that one's eigenvectors: that saves a pass, and lets the results merge.

    Examples:
        >>> batch = np.array([[1.0, 0.0], [1.0, 2.0]]), None
        >>> matrix = jc.fisher.ekfac(lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros((2, 3)), batch)
        >>> print(f"{matrix.trace():.1f}")
        9.0
    """
    if not isinstance(basis, Kronecker | EigenKronecker | None):
        raise ValueError(f"basis must be a result of `kfac` or `ekfac`, got {type(basis).__name__}")
    # Decomposed by one and the same program, so that all matrices on this basis agree to the last bit.
    basis = basis.decomposed() if isinstance(basis, Kronecker) else basis
    options = FisherOptions(kind, mask, pool_heads, chunk_size, num_samples, axis_name, max_factor)
    return _compiled.ekfac((model, likelihood, params, batch), key, options, basis)
