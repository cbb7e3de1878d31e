"""A session's model, as one process has loaded it."""

from collections.abc import KeysView, Sequence

from . import _native, _process
from .engine import Engine
from .options import LoadOptions


class Loaded:
    def __init__(self, engine: Engine, graph: _native.Graph, options: LoadOptions) -> None:
        self.process = _process.current
        self.engine, self.graph, self.options = engine, graph, options
        self.net = engine._here().load(graph, options)
        self._inputs = frozenset(name for name, _, _ in graph.inputs())
        self._required = frozenset(name for name, kind, _ in graph.inputs() if not kind.startswith("optional"))
        self._defaulted = frozenset(name for name, _, _ in graph.defaulted_inputs())
        self._outputs = frozenset(name for name, _, _ in graph.outputs())
        self._variants: dict[tuple[tuple[str, ...] | None, tuple[str, ...] | None], _native.Net] = {}

    def again(self, options: LoadOptions) -> "Loaded":
        """Takes the weights from this net, even from a parent's, as the file may be gone and they may have been swapped."""
        return Loaded(self.engine, self.graph.with_weights_of(self.net), options)

    def nets(self) -> list[_native.Net]:
        return [self.net, *self._variants.copy().values()]

    def net_for(self, given: KeysView[str], wanted: Sequence[str] | None) -> _native.Net:
        """A run that lacks an input, or gives one that has a default, gets a net of its own on the same weights."""
        inputs = outputs = None
        if wanted and not given >= self._required and frozenset(wanted) < self._outputs:
            outputs = tuple(sorted(set(wanted)))
        if self._defaulted and not self._defaulted.isdisjoint(given):
            inputs = tuple(sorted((self._inputs & given if outputs else self._inputs) | (self._defaulted & given)))
        if not inputs and not outputs:
            return self.net
        if (inputs, outputs) not in self._variants:
            with self.process.lock:
                if (inputs, outputs) not in self._variants:
                    net = self.engine._here().load(self.graph, self.options, self.net, inputs, outputs)
                    self._variants[inputs, outputs] = net
        return self._variants[inputs, outputs]
