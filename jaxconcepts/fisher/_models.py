"""The Fisher information of a model, in each structure."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    AxisName,
    Batch,
    Model,
    PyTree,
    as_arrays,
    count_examples,
    freeze,
    is_concrete,
    precise,
    thaw,
    with_auto_axes,
)
from jaxconcepts.fisher import _statistics
from jaxconcepts.fisher._dense import Dense
from jaxconcepts.fisher._diagonal import Diagonal
from jaxconcepts.fisher._finder import Network
from jaxconcepts.fisher._interaction import REFUSAL, by_interaction
from jaxconcepts.fisher._kronecker import EigenKronecker, Kronecker
from jaxconcepts.fisher._matrix import check_dense_size
from jaxconcepts.fisher._operator import Operator
from jaxconcepts.fisher._problem import MAX_FACTOR, Options, Problem, pose
from jaxconcepts.fisher._product import Product
from jaxconcepts.likelihoods import Likelihood, gaussian

M = TypeVar("M")


def dense(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    kind: str = "exact",
    key: Array | None = None,
    chunk_size: int | None = None,
    num_samples: int = 1,
    axis_name: AxisName = None,
) -> Dense:
    """The whole Fisher matrix `Σ w·JᵀF_out J / Σ w`, for at most 32,768 parameters.

    Args:
        model: `model(params, inputs) -> outputs`, a pure function with examples along axis 0.
        likelihood: The distribution of a target given its outputs.
        params: A pytree of arrays.
        batch: `(inputs, targets)` or `(inputs, targets, weights)`. Only `"empirical"` reads the targets.
        kind: `"exact"` takes a backward pass for each output of an example, at most 4,096. `"sampled"` is
            unbiased for it, from targets drawn from the model. `"empirical"` is another matrix: the mean
            outer product of the examples' gradients at the given targets.
        key: For `"sampled"`.
        chunk_size: How many examples to take at once. The default keeps a chunk near 64 MiB.
        num_samples: Draws for each example, for `"sampled"`.
        axis_name: Under `shard_map`, the axis over which the batch is split.

    Examples:
        >>> batch = np.array([[1.0, 0.0], [1.0, 2.0]]), None
        >>> matrix = jc.fisher.dense(lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros(2), batch)
        >>> print(matrix.to_dense())
        [[1. 1.]
         [1. 2.]]
    """
    return _estimate(
        dense_of_problem,
        model,
        likelihood,
        params,
        batch,
        key,
        Options(kind, chunk_size, num_samples, axis_name),
    )


def operator(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    kind: str = "exact",
    key: Array | None = None,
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
    options = Options(kind, chunk_size, num_samples, axis_name)
    weight = _estimate(_weight, model, likelihood, params, batch, key, options)
    params, batch = jax.tree.map(jnp.asarray, as_arrays((params, batch)))
    return Operator((freeze((model, likelihood, params, batch, key, options)),), weight)


def diagonal(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    kind: str = "exact",
    key: Array | None = None,
    chunk_size: int | None = None,
    num_samples: int = 1,
    axis_name: AxisName = None,
) -> Diagonal:
    """The diagonal of the Fisher matrix: exact for any model, and fast where `explain` finds layers.

    The arguments are those of `dense`. A model whose examples interact is refused.

    Examples:
        >>> batch = np.array([[1.0, 0.0], [1.0, 2.0]]), None
        >>> matrix = jc.fisher.diagonal(lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros(2), batch)
        >>> print(matrix.diagonal())
        [1. 2.]
    """
    return _estimate(
        _diagonal, model, likelihood, params, batch, key, Options(kind, chunk_size, num_samples, axis_name)
    )


def kfac(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    kind: str = "exact",
    key: Array | None = None,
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
    options = Options(kind, chunk_size, num_samples, axis_name, max_factor)
    return _estimate(_kfac, model, likelihood, params, batch, key, options)


def ekfac(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    kind: str = "exact",
    key: Array | None = None,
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
    options = Options(kind, chunk_size, num_samples, axis_name, max_factor)
    return _estimate(_ekfac, model, likelihood, params, batch, key, options, basis)


def explain(model: Model, params: PyTree, inputs: PyTree) -> PyTree:
    """What each leaf is taken for: `"dense"`, `"convolution"`, `"embedding"` or else `"diagonal"`.

    Examples:
        >>> params = {"w": np.ones((2, 3)), "b": np.ones((1, 3))}
        >>> jc.fisher.explain(lambda p, x: x @ p["w"] + p["b"], params, np.ones((4, 2)))
        {'b': 'diagonal', 'w': 'dense'}
    """

    def kinds(params: PyTree, inputs: PyTree) -> PyTree:
        problem = pose(model, gaussian(), params, (inputs, None), None, Options())
        layers = map((problem.single or problem.batched).layers.get, range(len(problem.leaves)))
        return freeze(problem.treedef.unflatten(layer.kind if layer else "diagonal" for layer in layers))

    def without_shardings(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else leaf

    count_examples("inputs", inputs := as_arrays(inputs))
    return thaw(jax.eval_shape(kinds, *jax.tree.map(without_shardings, (as_arrays(params), inputs))))


def _estimate(
    structure: Callable[..., tuple[M, Array | None]],
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    key: Array | None,
    options: Options,
    *extras: PyTree,
) -> M:
    matrix, refused = _compute(structure, model, likelihood, params, batch, key, options.checked(key), extras)
    if refused is not None and is_concrete(refused) and refused:
        raise ValueError(REFUSAL)
    return matrix


@precise("structure", "model", "likelihood", "options")
def _compute(
    structure: Callable[..., Any],
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    key: Array | None,
    options: Options,
    extras: tuple[PyTree, ...],
) -> Any:
    def run(arguments: PyTree, extras: tuple[PyTree, ...]) -> Any:
        return structure(pose(*arguments), *extras)

    return with_auto_axes(run, (model, likelihood, params, batch, key, options), extras)


def _weight(problem: Problem) -> tuple[Array, None]:
    return problem.mean(())[1], None


def dense_of_problem(problem: Problem) -> tuple[Dense, Array | None]:
    template = problem.template()
    check_dense_size(template)

    def split() -> tuple[Array, Array]:
        return _statistics.outer_products(problem, _single(problem))

    def whole() -> tuple[Array, Array]:
        return Product([problem]).to_dense(), _weight(problem)[0]

    problem.check_exact_cost()
    (entries, weight), refused = by_interaction(problem, split, whole)
    return Dense(entries, template, weight), refused


def _diagonal(problem: Problem) -> tuple[Diagonal, Array | None]:
    return by_interaction(problem, lambda: Diagonal(*_statistics.squares(problem, _single(problem))), None)


def _kfac(problem: Problem) -> tuple[Kronecker, Array | None]:
    return _from_layers(problem, lambda network: _statistics.kronecker(problem, network))


def _ekfac(problem: Problem, basis: EigenKronecker | None) -> tuple[EigenKronecker, Array | None]:
    def build(network: Network) -> EigenKronecker:
        bases = (basis or _statistics.kronecker(problem, network).decomposed()).bases
        return _statistics.eigen_kronecker(problem, network, bases)

    return _from_layers(problem, build)


def _from_layers(problem: Problem, build: Callable[[Network], M]) -> tuple[M, Array | None]:
    """Sampled targets leave no cross terms on average, so then the whole batch may serve as one example."""
    if problem.options.kind != "sampled":
        return by_interaction(problem, lambda: build(_single(problem)), None)
    if problem.single and not problem.independent and problem.single.outline() != problem.batched.outline():
        return build(problem.batched), None
    return by_interaction(problem, lambda: build(_single(problem)), lambda: build(problem.batched))


def _single(problem: Problem) -> Network:
    assert problem.single is not None
    return problem.single
