"""A traced model whose layers' inputs and cotangents can be read."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, PyTree, Shape, jaxprs, varying_like
from jaxconcepts._network._biases import find_addends
from jaxconcepts._network._layout import BLOCK, INPUT, OUTPUT, Layout
from jaxconcepts._network._search import Provenance, Search, Site
from jaxconcepts._network._taps import Operands, Shifts, run
from jaxconcepts._network._views import View

_KINDS = ["embedding", "convolution", "dense"]  # A weight's first use in this order gives it its layout.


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
        """For each site, how many outer products each block of one example's gradient is the sum of."""
        return [
            site.result.size
            * site.use.copies
            // self.layout.size(BLOCK)
            // self.layout.size(INPUT if transposed else OUTPUT)
            for site, transposed in zip(self.sites, self.transposed, strict=True)
        ]

    @property
    def size(self) -> int:
        return self.layout.size(BLOCK) * self.layout.size(INPUT) * self.layout.size(OUTPUT)

    def is_lookup(self) -> bool:
        return all(site.use.kind == "embedding" for site in self.sites)

    def is_routed(self) -> bool:
        """Whether its blocks are experts, each of which sees only some of the rows."""
        return any(site.use.route for site in self.sites)

    def copied_entries(self) -> int:
        """The size of the rows that the model itself never makes: patches, and each expert's own."""
        counts = zip(self.sites, self.rows, strict=True)
        copied = sum(rows for site, rows in counts if site.use.kind == "convolution" or site.use.route)
        return copied * self.layout.size(BLOCK) * (self.layout.size(INPUT) + self.layout.size(OUTPUT))


@dataclasses.dataclass(frozen=True)
class Network:
    traced: jaxprs.Traced
    """Of the list of leaves, and the inputs."""
    shapes: Sequence[Shape]
    """Of the leaves."""
    search: Search
    whole_batch: bool
    """Whether it was traced on the batch, and not on one example."""
    layers: dict[int, Layer] = dataclasses.field(default_factory=dict)
    """By the index of their leaf."""

    @property
    def entries_outside_layers(self) -> int:
        """The size of the other leaves, whose gradients are formed for each example and direction."""
        return sum(math.prod(shape) for index, shape in enumerate(self.shapes) if index not in self.layers)

    def biases(self) -> dict[int, int]:
        """For each layer that has a bias of its own, that leaf's index."""
        leaves: Any = self.traced.jaxpr.invars
        addends = find_addends(self.traced.jaxpr, len(self.shapes))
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
    ) -> tuple[tuple[Array, ...], dict[int, list[Array]], Callable[[Sequence[Array]], list[Any]]]:
        """The outputs, each layer's inputs at each site, and a pullback.

        For each leaf the pullback gives its gradient or, if it is a layer, its cotangents at each site.
        """
        others = {index: leaf for index, leaf in enumerate(leaves) if index not in self.layers}
        sites = [site for layer in self.layers.values() for site in layer.sites]
        shifts = {site.address: jnp.zeros_like(site.result) for site in sites}
        dtype = jnp.result_type(jnp.float32, *leaves)

        def tapped(others: dict[int, Array], shifts: Shifts) -> tuple[tuple[Array, ...], Operands]:
            args = [*(others.get(index, leaf) for index, leaf in enumerate(leaves)), *jax.tree.leaves(inputs)]
            outputs, operands = run(self.traced.jaxpr, self.traced.consts, args, shifts)
            return tuple(outputs), operands

        outputs, backward, operands = jax.vjp(tapped, others, varying_like(shifts, leaves), has_aux=True)
        operands = jax.tree.map(jnp.asarray, operands)

        def read(site: Site) -> Array:
            rows = site.use.inputs(operands[site.address])
            return rows if site.use.kind == "embedding" else rows.astype(dtype)

        def pullback(seeds: Sequence[Array]) -> list[Any]:
            found, cotangents = backward(tuple(seeds))
            for index, layer in self.layers.items():
                found[index] = [
                    site.use.cotangents(cotangents[site.address], operands[site.address]).astype(dtype)
                    for site in layer.sites
                ]
            return [found[index] for index in range(len(leaves))]

        return (
            outputs,
            {index: list(map(read, layer.sites)) for index, layer in self.layers.items()},
            pullback,
        )


def find_layers(traced: jaxprs.Traced, shapes: Sequence[Shape], *, whole_batch: bool) -> Network:
    """Find the leaves, the first arguments, that are used only as the weights of layers."""
    given = [
        Provenance(of_leaves=True, view=None if 0 in shape else View.of_leaf(index, shape))
        for index, shape in enumerate(shapes)
    ]
    given += [Provenance(of_inputs=True)] * (len(traced.jaxpr.invars) - len(shapes))
    search = Search()
    search.give_up(search.walk(traced.jaxpr, given, (), ()))
    return with_common_layers([Network(traced, shapes, search, whole_batch)])[0]


def with_common_layers(networks: Sequence[Network]) -> list[Network]:
    """Networks on the same leaves, of which one is a layer only if all read it as the same matrices."""
    shapes = networks[0].shapes
    unrecognised = set().union(*(network.search.unrecognised for network in networks))

    def by_leaf(sites: Sequence[Site]) -> dict[int, list[Site]]:
        grouped: dict[int, list[Site]] = {}
        for site in sorted(sites, key=lambda site: (site.use.view.leaf, _KINDS.index(site.use.kind))):
            grouped.setdefault(site.use.view.leaf, []).append(site)
        return grouped

    firsts = {
        index: sites[0].use
        for index, sites in by_leaf([site for network in networks for site in network.search.sites]).items()
        if index not in unrecognised and _agree(sites, shapes[index])
    }

    def layer(index: int, sites: list[Site]) -> Layer:
        layout = firsts[index].layout(shapes[index])
        transposed = [site.use.layout(shapes[index]) != layout for site in sites]
        return Layer(firsts[index].kind, layout, sites, transposed)

    def layers(network: Network) -> dict[int, Layer]:
        found = by_leaf(network.search.sites)
        return {index: layer(index, sites) for index, sites in found.items() if index in firsts}

    return [dataclasses.replace(network, layers=layers(network)) for network in networks]


def _agree(sites: list[Site], shape: Shape) -> bool:
    first = sites[0].use.layout(shape)
    return all(
        (layout := site.use.layout(shape)) == first
        or (layout == first.transposed() and site.use.kind != "embedding")
        for site in sites
    )
