"""Closed-form kernels for a linear graph: transit chains that feed the normal modes of the rest.

The state is the chains' amounts followed by the modes. Under infusions, a chain decays towards its equilibrium.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from math import factorial

import casadi as ca

from mflc.compiler.graph import Graph
from mflc.compiler.kernels import erlang
from mflc.compiler.kernels.builder import SX, Builder, SymbolicKernel
from mflc.compiler.kernels.modes import diagonalise, is_tree, outflow
from mflc.compiler.kernels.translate import translate

_DEEPEST = 2  # with more components upstream, too many digits would be lost where all their rates coincide


@dataclass(frozen=True)
class Layout:
    chains: list[list[str]]
    components: list[list[str]]
    depths: list[int]  # the most components upstream of each


def closed_form(graph: Graph) -> Layout | None:
    """How the graph splits into chains and modes, or None if it needs an ODE solver."""
    system = graph.system
    if graph.couplings is None or any(c.initial for c in system.compartments):
        return None
    if any(i.density or i.cumulative for i in system.inputs):
        return None
    # A lone compartment is cheaper as a mode, but as a chain it leaves one component fewer in series.
    return _layout(graph, shortest_chain=2) or _layout(graph, shortest_chain=1)


def _layout(graph: Graph, shortest_chain: int) -> Layout | None:
    edges = graph.couplings
    assert edges is not None
    targets = {name: [t for s, t in edges if s == name] for name in graph.compartments}
    sources = {name: [s for s, t in edges if t == name] for name in graph.compartments}
    chains = []
    for chain in ([name] for name in graph.compartments if not sources[name]):
        while len(targets[chain[-1]]) == 1 and (following := targets[chain[-1]][0]) and len(sources[following]) == 1:
            if sum(edges[following, t] for t in targets[following]) != edges[chain[-1], following]:
                break
            chain.append(following)
        chains += [chain] * (len(chain) >= shortest_chain and any(s == chain[-1] for s, _ in graph.flows))
    components = [members for members in graph.components() if not any(members[0] in chain for chain in chains)]
    depths: list[int] = []
    for members in components:
        feeding = {source for name in members for source in sources[name]}
        depths.append(max((d + 1 for d, c in zip(depths, components, strict=False) if feeding & set(c)), default=0))
    drains = all(any(t not in members for s, t in graph.flows if s in members) for members in components)
    solvable = components and drains and max(depths) <= _DEEPEST and all(is_tree(c, edges) for c in components)
    return Layout(chains, components, depths) if solvable else None


class LinearSolver:
    def __init__(self, builder: Builder, graph: Graph, layout: Layout, *, infused: bool) -> None:
        assert graph.couplings is not None
        self._builder = builder
        edges = {edge: translate(rate, builder.named) for edge, rate in graph.couplings.items()}
        self._modes = modes = diagonalise(builder, layout.components, layout.depths, edges, builder.plain("spread"))
        linked = [name for chain in layout.chains for name in chain]
        self.chained, self.names = len(linked), linked + modes.names
        self.state = builder.jets("state", len(self.names))
        self.to_amounts = ca.diagcat(ca.SX.eye(self.chained), modes.right)
        self.from_amounts = ca.diagcat(ca.SX.eye(self.chained), modes.left)
        self.gap = modes.gap

        self._chains = []  # each chain's places in the state, its rate, and the modes' shares of what leaves it
        for chain in layout.chains:
            rate = outflow(chain[0], edges)
            exits = {t: k for (s, t), k in edges.items() if s == chain[-1]}
            split = ca.vertcat(
                *(0 if n not in exits else exits[n] / rate if len(exits) > 1 else 1 for n in modes.names)
            )
            self._chains.append(([linked.index(name) for name in chain], rate, modes.left @ ca.sparsify(split)))
        self._infused = ca.SX.zeros(len(self.names))
        for k, entry in enumerate(graph.system.inputs if infused else ()):
            self._infused += builder.constant(self._unit_infusion(entry.compartment)) * builder.jet("rates", k)

    def kernels(self, *, steady: bool) -> dict[str, SymbolicKernel]:
        """`decay` moves the modes on. `feed` follows it while the chains hold drug."""
        builder, state, infused, chained = self._builder, self.state, self._infused, self.chained
        step = builder.jet("step")
        exponents = builder.constant(self._modes.rates) * step
        shrinks = ca.exp(-exponents)
        decayed = state[chained:] * shrinks
        for j in (j for j in range(exponents.numel()) if not infused[chained + j].is_zero()):
            decayed[j] += infused[chained + j] * step * _mean_decay(builder, exponents[j], shrinks[j])
        kernels = {"decay": builder.kernel({"state": ca.vertcat(state[:chained, 0], decayed)})}

        fed, periodic = ca.SX(state), ca.SX(state)
        for places, rate, shares in self._chains:
            u = builder.constant(rate) * step + 1e-13  # the derivative rule divides by u
            excess = (state - infused)[places]
            fed[places] = infused[places] + erlang.shifted(builder, excess, u)
            fed[chained:] += builder.constant(shares) * self._delivered(excess, u, exponents)
            if steady:
                moved = erlang.poisson(u, len(places))
                for j, place in enumerate(places):
                    arriving = sum(moved[j - i] * periodic[places[i]] for i in range(j))
                    periodic[place] = (state[place] + arriving) / -ca.expm1(-u)
                periodic[chained:] += builder.constant(shares) * self._delivered(periodic[places], u, exponents)
        if chained:
            kernels["feed"] = builder.kernel({"state": fed})
        if steady:  # from b, the state one interval after an empty start, to x = Φ(interval) x + b
            # Without elimination there is none, and the slowest rate is rounding error.
            periodic[chained:] /= ca.if_else(exponents > 1e-12, -ca.expm1(-exponents), ca.SX.nan(exponents.numel()))
            kernels["steady"] = builder.kernel({"state": periodic})
        return kernels

    def _delivered(self, amounts: SX, u: SX, exponents: SX) -> SX:
        return ca.vertcat(*(erlang.delivered(self._builder, amounts, u, v) for v in ca.vertsplit(exponents)))

    def _unit_infusion(self, compartment: str) -> SX:
        """The chains' equilibrium under an infusion at unit rate, then what flows into each mode at it."""
        place = self.names.index(compartment)
        level, inflow = ca.SX.zeros(self.chained), self.from_amounts[self.chained :, place]
        for places, rate, shares in self._chains:
            if place in places:
                level[places[places.index(place) :]], inflow = 1 / rate, shares
        return ca.vertcat(level, inflow)


def _mean_decay(builder: Builder, v: SX, shrink: SX) -> SX:
    """(1 - exp(-v))/v, which holds for a rate of zero too. It is E_0 of E_k = ∫ s^k exp(-v s) ds over 0..1."""
    series = reduce(lambda tail, j: 1 / (factorial(j) * (j + 3)) - v * tail, range(8, -1, -1), 0)
    downwards = list(accumulate((2, 1), lambda e, k: (v * e + shrink) * (1 / k), initial=series))[::-1]
    upwards = list(accumulate((1, 2), lambda e, k: (k * e - shrink) * (1 / v), initial=(1 - shrink) * (1 / v)))
    moments = ca.if_else(ca.fabs(v) < 0.1, ca.vertcat(*downwards), ca.vertcat(*upwards))
    return builder.primitive(v, moments, lambda e, dv: ca.vertcat(-e[1:] * dv, 0))[0]
