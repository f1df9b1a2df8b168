"""The Fisher information of a model, in each structure."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxconcepts._core import (
    Array,
    AxisName,
    Batch,
    Model,
    PyTree,
    as_arrays,
    check_count,
    check_flag,
    placed_like,
    precise,
    refuse_if,
    static_mask,
    with_auto_axes,
    with_split_results,
)
from jaxconcepts.fisher import estimators
from jaxconcepts.fisher._directions import directions_of
from jaxconcepts.fisher._factors import MAX_FACTOR
from jaxconcepts.fisher._problem import Problem
from jaxconcepts.fisher._sums import REFUSAL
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
    options = _Options(kind, mask, pool_heads, chunk_size, num_samples, axis_name)
    return _dense((model, likelihood, params, batch), key, options)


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
    options = _Options(kind, mask, pool_heads, chunk_size, num_samples, axis_name)
    return _operator(model, likelihood, params, batch, key, options.checked(params, key))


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
    options = _Options(kind, mask, pool_heads, chunk_size, num_samples, axis_name)
    return _low_rank((model, likelihood, params, batch), key, options)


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

    The arguments are those of `dense`. A model whose examples interact needs `kind="sampled"`.

    Examples:
        >>> batch = np.array([[1.0, 0.0], [1.0, 2.0]]), None
        >>> matrix = jc.fisher.diagonal(lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros(2), batch)
        >>> print(matrix.diagonal())
        [1. 2.]
    """
    options = _Options(kind, mask, pool_heads, chunk_size, num_samples, axis_name)
    return _diagonal((model, likelihood, params, batch), key, options)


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
    A model whose examples interact needs `kind="sampled"`.

    Examples:
        >>> batch = np.array([[1.0, 0.0], [1.0, 2.0]]), None
        >>> matrix = jc.fisher.kfac(lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros((2, 3)), batch)
        >>> print(f"{matrix.trace():.1f}")
        9.0
    """
    options = _Options(kind, mask, pool_heads, chunk_size, num_samples, axis_name, max_factor)
    return _kfac((model, likelihood, params, batch), key, options)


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
    options = _Options(kind, mask, pool_heads, chunk_size, num_samples, axis_name, max_factor)
    return _ekfac((model, likelihood, params, batch), key, options, basis)


class _Options(NamedTuple):
    kind: str
    mask: Any
    pool_heads: bool
    chunk_size: int | None
    num_samples: int
    axis_name: AxisName
    max_factor: int = MAX_FACTOR

    def checked(self, params: PyTree, key: Array | None) -> "_Options":
        if directions_of(self.kind, self.num_samples).are_random and key is None:
            raise ValueError(f"key must be a random key for kind={self.kind!r}, got None")
        check_flag("pool_heads", self.pool_heads)
        check_count("max_factor", self.max_factor, minimum=0)
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)
        return self._replace(mask=static_mask(self.mask, params))

    def problem(
        self, model: Model, likelihood: Likelihood, params: PyTree, batch: Batch, key: Array | None
    ) -> Problem:
        directions = directions_of(self.kind, self.num_samples)
        names = "mask", "pool_heads", "chunk_size", "axis_name"
        return Problem.of(
            model, likelihood, params, batch, directions, key=key, **{n: getattr(self, n) for n in names}
        )


def _estimator(estimate: Callable[..., Any], *, keeps_batches_whole: bool = False) -> Callable[..., Any]:
    """`estimate(problem, max_factor, basis)` as a compiled function of the user's arguments."""

    def split(params: PyTree, options: _Options) -> list[Array]:
        """The leaves whose layout on a mesh the matrix follows. One that is not made by leaf stays whole."""
        if options.mask is not None:
            params = jax.tree.map(lambda flag, leaf: leaf if flag else None, options.mask, as_arrays(params))
        return [] if keeps_batches_whole else [x for x in jax.tree.leaves(params) if isinstance(x, jax.Array)]

    @precise("model", "likelihood", "options")
    def fisher(
        model: Model,
        likelihood: Likelihood,
        params: PyTree,
        batch: Batch,
        key: Any,
        options: _Options,
        basis: Any,
    ) -> tuple[Any, Array | None]:
        def run(arguments: tuple[Any, ...], basis: Any) -> tuple[Any, Array | None]:
            problem = options.problem(*arguments).compared()
            may_interact = keeps_batches_whole or problem.directions.are_random
            return estimate(problem, options.max_factor, basis), None if may_interact else problem.interacts

        return with_split_results(
            run, (model, likelihood, params, batch, key), basis, leaves=split(params, options)
        )

    def checked(arguments: tuple[Any, ...], key: Array | None, options: _Options, basis: Any = None) -> Any:
        options = options.checked(arguments[2], key)
        matrix, refused = fisher(*arguments, key, options, basis)  # type: ignore[call-arg]
        refuse_if(refused, REFUSAL)
        return placed_like(matrix, split(arguments[2], options))

    return checked


def _in_eigenbasis(problem: Problem, max_factor: int, basis: EigenKronecker | None) -> EigenKronecker:
    # The draws that chose a basis would find too little curvature along its last vectors.
    bases = (basis or estimators.kronecker(problem.redrawn(), max_factor).decomposed()).bases
    return estimators.eigen_kronecker(problem, bases)


_dense = _estimator(lambda problem, *_: estimators.dense(problem), keeps_batches_whole=True)
_low_rank = _estimator(lambda problem, *_: estimators.low_rank(problem), keeps_batches_whole=True)
_diagonal = _estimator(lambda problem, *_: estimators.diagonal(problem))
_kfac = _estimator(lambda problem, max_factor, _: estimators.kronecker(problem, max_factor))
_ekfac = _estimator(_in_eigenbasis)


@precise("model", "likelihood", "options")
def _operator(
    model: Model, likelihood: Likelihood, params: PyTree, batch: Batch, key: Array | None, options: _Options
) -> Operator:
    def outline(problem: Problem) -> tuple[PyTree, Array]:
        return problem.template(), problem.num_observations

    def on_problem(function: Callable[..., Any], *extras: PyTree) -> Any:
        arguments = model, likelihood, params, batch, key
        return with_auto_axes(lambda own, *rest: function(options.problem(*own), *rest), arguments, *extras)

    matvec = functools.partial(on_problem, lambda problem, vector: estimators.product(problem)(vector))
    return Operator.of(matvec, *on_problem(outline))
