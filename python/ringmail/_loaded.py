"""A session's model, as one process has loaded it."""

from collections.abc import Sequence

from . import _native, _process
from .engine import Engine
from .options import LoadOptions


class Loaded:
    def __init__(self, engine: Engine, graph: _native.Graph, options: LoadOptions) -> None:
        self.process = _process.current
        self.engine, self.graph, self.options = engine, graph, options
        self.net = engine._here().load(graph, options)
        self.inputs = frozenset(self.net.input_names())
        self._outputs = frozenset(name for name, _, _ in graph.outputs())
        self._heads: dict[frozenset[str], _native.Net] = {}

    def again(self, options: LoadOptions) -> "Loaded":
        """Takes the weights from this net, even from a parent's, as the file may be gone and they may have been swapped."""
        return Loaded(self.engine, self.graph.with_weights_of(self.net), options)

    def head(self, outputs: Sequence[str]) -> _native.Net:
        """The net for a run that lacks inputs, which only other outputs may need."""
        wanted = frozenset(outputs)
        if not wanted < self._outputs:
            return self.net
        if wanted not in self._heads:
            with self.process.lock:
                if wanted not in self._heads:
                    self._heads[wanted] = self.engine._here().load(self.graph, self.options, (self.net, sorted(wanted)))
        return self._heads[wanted]
