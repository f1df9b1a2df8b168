"""A traced model whose layers' inputs and cotangents can be read."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, Model, PyTree, Shape, varying_like
from jaxconcepts.fisher._finder._biases import find_addends
from jaxconcepts.fisher._finder._jaxprs import leaf_equations
from jaxconcepts.fisher._finder._search import Search, Site
from jaxconcepts.fisher._finder._taps import Taps, run
from jaxconcepts.fisher._finder._views import View
from jaxconcepts.fisher._layout import BLOCK, INPUT, OUTPUT, Layout


@dataclasses.dataclass(frozen=True)
class Layer:
    """A leaf whose every use is a known linear operation."""

    kind: str
    layout: Layout
    sites: Sequence[Site]
    transposed: Sequence[bool]
    """For each site, whether its inputs lie along the layout's outputs, as for a tied embedding."""

    @property
    def rows(self) -> list[int]:
        """For each site, how many outer products its part of one example's gradient is the sum of."""
        return [
            site.result.size // self.layout.size(BLOCK) // self.layout.size(INPUT if transposed else OUTPUT)
            for site, transposed in zip(self.sites, self.transposed, strict=True)
        ]

    def is_lookup(self) -> bool:
        return all(site.use.kind == "embedding" for site in self.sites)


@dataclasses.dataclass(frozen=True)
class Network:
    traced: Any
    num_leaves: int
    layers: dict[int, Layer]
    """By the index of their leaf."""
    entries: int
    """How many numbers the traced pass computes: a bound on what differentiating it keeps."""
    epsilon: float
    """The rounding error of the narrowest floating type in it."""
    whole_batch: bool
    """Whether it was traced on the batch, and not on one example."""

    def biases(self) -> dict[int, int]:
        """For each layer that has a bias of its own, that leaf's index."""
        leaves = self.traced.jaxpr.invars[: self.num_leaves]
        addends = find_addends(self.traced.jaxpr, self.num_leaves)
        owners: dict[int, int] = {}
        for index, layer in self.layers.items():
            bias = addends.get(layer.sites[0].address[:-1])
            if bias is None or bias in self.layers or layer.kind == "embedding" or any(layer.transposed):
                continue
            if leaves[bias].aval.size == layer.layout.size(BLOCK) * layer.layout.size(OUTPUT):
                owners.setdefault(bias, index)
        return {index: bias for bias, index in owners.items()}

    def outline(self) -> dict[int, Any]:
        """All that decides the shapes of its Kronecker factors."""
        return {
            index: (
                layer.layout,
                {(site.use.kind, flag) for site, flag in zip(layer.sites, layer.transposed, strict=True)},
            )
            for index, layer in self.layers.items()
        }

    def vjp(
        self, leaves: Sequence[Array], inputs: PyTree
    ) -> tuple[Array, dict[int, list[Array]], Callable[[Array], list[Any]]]:
        """The outputs, each layer's inputs at each site, and a pullback.

        For each leaf the pullback gives its gradient or, if it is a layer, its cotangents at each site.
        """
        others = {index: leaf for index, leaf in enumerate(leaves) if index not in self.layers}
        shifts = {
            site.address: jnp.zeros_like(site.result)
            for layer in self.layers.values()
            for site in layer.sites
        }
        dtype = jnp.result_type(jnp.float32, *leaves)

        def tapped(others: dict[int, Array], shifts: Taps) -> tuple[Array, Taps]:
            args = [*(others.get(index, leaf) for index, leaf in enumerate(leaves)), *jax.tree.leaves(inputs)]
            (outputs,), operands = run(self.traced.jaxpr, self.traced.consts, args, shifts)
            return outputs, operands

        outputs, backward, operands = jax.vjp(tapped, others, varying_like(shifts, leaves), has_aux=True)

        def read(site: Site) -> Array:
            rows = site.use.inputs(jnp.asarray(operands[site.address]))
            return rows if site.use.kind == "embedding" else rows.astype(dtype)

        def pullback(cotangent: Array) -> list[Any]:
            found, cotangents = backward(cotangent)
            for index, layer in self.layers.items():
                found[index] = [
                    site.use.cotangents(cotangents[site.address]).astype(dtype) for site in layer.sites
                ]
            return [found[index] for index in range(len(leaves))]

        return (
            outputs,
            {index: list(map(read, layer.sites)) for index, layer in self.layers.items()},
            pullback,
        )


def find_layers(model: Model, leaves: Sequence[Array], inputs: PyTree, *, whole_batch: bool) -> Network:
    """Trace `model(leaves, inputs)` and find the leaves that are used only as the weights of layers."""
    traced = jax.make_jaxpr(model)(leaves, inputs)
    views = [View.of_leaf(index, leaf.shape) if leaf.size else None for index, leaf in enumerate(leaves)]
    search = Search()
    search.give_up(search.walk(traced.jaxpr, views + [None] * len(jax.tree.leaves(inputs)), (), ()))

    sites: dict[int, list[Site]] = {}
    for site in search.sites:
        if site.use.view.leaf not in search.unrecognised:
            sites.setdefault(site.use.view.leaf, []).append(site)
    layers = {index: layer for index in sorted(sites) if (layer := _layer(sites[index], leaves[index].shape))}

    computed: list[tuple[Any, int]] = [
        (result.aval, repeats)
        for eqn, repeats in leaf_equations(traced.jaxpr)
        for result in eqn.outvars
        if hasattr(result.aval, "dtype")
    ]
    floats = {aval.dtype for aval, _ in computed if jnp.issubdtype(aval.dtype, jnp.floating)}
    return Network(
        traced,
        len(leaves),
        layers,
        entries=sum(aval.size * repeats for aval, repeats in computed) - search.view_entries,
        epsilon=max(float(jnp.finfo(dtype).eps) for dtype in floats or {jnp.float32}),
        whole_batch=whole_batch,
    )


def _layer(sites: list[Site], shape: Shape) -> Layer | None:
    """The layer that these uses make, if they all read the weight as the same matrices."""
    sites = sorted(sites, key=lambda site: ["embedding", "convolution", "dense"].index(site.use.kind))
    layouts = [site.use.layout(shape) for site in sites]
    first = layouts[0]
    for site, layout in zip(sites, layouts, strict=True):
        if layout != first and (layout != first.transposed() or site.use.kind == "embedding"):
            return None
    return Layer(sites[0].use.kind, first, sites, [layout != first for layout in layouts])
