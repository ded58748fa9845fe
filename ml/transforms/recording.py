"""Records one call of a function, and replays it with the effects on Matrices that the call itself would have."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from pumice.engine.ir.errors import CaptureError
from pumice.engine.ir.graph import Graph, HostStep, Region
from pumice.engine.ir.sizes import Symbols, hint
from pumice.engine.ir.spec import Spec
from pumice.engine.ir.storage import Storage, View, unshare
from pumice.engine.runtime.engine import default_engine, require_values
from pumice.engine.runtime.executable import Executable
from pumice.engine.runtime.region import Sizes
from pumice.ml.core import autograd, guards
from pumice.ml.core.matrix import Matrix
from pumice.ml.ops.views import UNTRACKED, base_of
from pumice.ml.ops.writes import require_writable
from pumice.ml.transforms import nests
from pumice.ml.transforms.cache_logs import LoggedCache, log_of, returned_logs
from pumice.ml.transforms.pipeline import optimize
from pumice.ml.transforms.state.arguments import Arguments, containers
from pumice.ml.transforms.state.python_state import KEEPS_STATE, PythonState
from pumice.ml.transforms.tracer import MatrixTracer

Owner: TypeAlias = Matrix | int  # of a grad: a Matrix, or the number of an argument


def dense_spec(spec: Spec) -> Spec:
    return spec if spec.is_dense and not spec.offset else spec.like()


@dataclass(eq=False)
class Recording:
    """The graph's inputs are the arguments, then the grads that are read. Its outputs are the results, then the grads
    that are set, the tables of logs, and the Matrices that the function has left behind.
    """

    graph: Graph
    guards: guards.Guards
    state: PythonState | None
    layout: nests.Layout  # of the result
    has_effects: bool  # Then the layout also has the values that it stores, and its changes to the arguments.
    uses_containers: bool  # whether the layout has one of the arguments' lists or dicts
    numbers: Sequence[Any]  # the symbolic ones in the layout
    originals: dict[int, Callable[[], Matrix | None] | int]  # results that are an outer Matrix or an input itself
    differentiable: list[int]  # the results that would have had a gradient history
    rewritten: list[Owner]  # the arguments and outer Matrices to which a write would have given another history
    bases: list[tuple[int, int, bool]]  # a result, the output that it is a view of, and whether no_grad() parted them
    grads_read: list[tuple[Owner, Spec | None]]
    grads_set: list[tuple[Owner, int | None]]  # to that output
    logs: list[tuple[int, int]]  # a result that is a cache whose output has the log's rows, and the output of its table
    needs_caches: bool  # whether the logs that it was given cannot stand for their caches
    left_behind: list[tuple[weakref.ref[Matrix], int]]
    engine: Any

    def seen_through(self) -> set[int]:
        """The inputs that are written or returned. For them, a dense copy is not as good as the argument itself."""
        seen = self.graph.written() | self.graph.kept()
        seen.update(
            view.storage for node in self.graph.nodes if isinstance(node.contract, HostStep) for view in node.inputs
        )
        return {i for i, view in enumerate(self.graph.inputs) if view.storage in seen}


class Replay:
    """A Recording with its Executable."""

    def __init__(self, recording: Recording, symbols: Symbols | None, saves_memory: bool) -> None:
        graph = recording.graph
        direct = {graph.outputs[i].storage for _, i in recording.grads_set if i is not None}
        self.recording = recording
        optimized, self._picks = _with_region_outputs(optimize(graph), symbols)
        self.executable = Executable(recording.engine, optimized, symbols, recording.numbers, direct, saves_memory)
        self._changed = None if recording.state is None or recording.state.is_constant else recording.state.changed
        is_outer = all(isinstance(owner, Matrix) for owner, _ in recording.grads_set)
        self._outer_grads_set: Any = recording.grads_set if is_outer else None
        self._ends_in_host_step = bool(graph.nodes) and getattr(graph.nodes[-1].contract, "is_last", False)
        self.writes = bool(self.executable.written_state or self.executable.written_inputs)
        # whether the executable's one output is the result, and the call has no other effect
        self.is_plain = recording.layout == 0 and len(graph.outputs) == 1 and not recording.originals
        self.is_plain &= not (recording.grads_read or recording.grads_set)
        self.is_plain &= not recording.rewritten and self._picks is None
        recording.graph = Graph((), (), ())  # the executable has what is needed of it

    def is_stale(self) -> bool:
        """Whether it can never apply again."""
        recording, executable = self.recording, self.executable
        if recording.state is not None and recording.state.lost():
            return True
        return executable.generation != executable.engine.generation or recording.guards.lost()

    def applies(self, inputs: Sequence[Matrix]) -> bool:
        recording, executable = self.recording, self.executable
        if executable.generation != executable.engine.generation:
            return False
        if recording.guards.held_at != guards.Changes.count and not recording.guards.hold():
            return False
        if self._changed is not None and self._changed():
            return False
        for owner, spec in recording.grads_read:
            grad = (inputs[owner] if isinstance(owner, int) else owner)._grad
            if spec is not (None if grad is None else grad._view.spec):
                return False
        return True

    def meets_aliases(self, inputs: Sequence[Matrix]) -> bool:
        """Whether the graph writes memory that it also knows under another name, where it would not see the write.

        A cache that it writes first gets memory of its own.
        """
        executable = self.executable
        if self.recording.grads_read:
            inputs = [*inputs, *self._grads(inputs)]
        for x in inputs:
            if x._view.storage in executable.written_state:
                return True
        if not executable.written_inputs:
            return False
        views = [x._view for x in inputs]
        written = [(i, views[i]) for i in executable.written_inputs]
        unshare(view for _, view in written)
        if any(view.storage in executable.read_state for _, view in written):
            return True
        if len({view.storage for view in views}) == len(views):
            return False
        return any(view.overlaps(other) for i, view in written for j, other in enumerate(views) if i != j)

    def _grads(self, inputs: Sequence[Matrix]) -> list[Matrix]:
        """Those that are inputs of the graph."""
        owners = [inputs[owner] if isinstance(owner, int) else owner for owner, _ in self.recording.grads_read]
        return [owner._grad for owner in owners if owner._grad is not None]

    def run(self, inputs: Sequence[Matrix], views: list[View], sized: Sizes | None, args: Any, kwargs: Any) -> Any:
        """`inputs` are the Matrices among the arguments. `views` are theirs, or dense copies of them."""
        executable, recording = self.executable, self.recording
        if recording.grads_read:
            inputs = [*inputs, *self._grads(inputs)]
            views += [grad._view for grad in inputs[len(views) :]]
        rewritten = []
        for owner in recording.rewritten:
            rewritten.append(inputs[owner] if isinstance(owner, int) else owner)
            require_writable("capture", rewritten[-1])
        grads_set = self._outer_grads_set
        if grads_set is None:
            grads_set = [(inputs[one] if isinstance(one, int) else one, i) for one, i in recording.grads_set]
        for x, _ in grads_set:
            x._grad = None  # so that its memory can be used again, unless the caller has kept it
        outputs = executable.run(views) if sized is None else executable.run(views, sized)
        if self._picks is not None:
            whole, outputs = outputs, []
            for i, spec in self._picks:
                view = whole[i]
                outputs.append(view if view.spec is spec else View(view.storage, spec, view.base))
        if rewritten:
            autograd.Node(autograd.CaptureBoundary(), (), [base_of(x) for x in rewritten])
            guards.changed()
        if self._ends_in_host_step:
            return outputs
        results = list(map(Matrix, outputs))
        for i, table in recording.logs:
            results[i] = LoggedCache((results[i], results[table]))
        for i, original in recording.originals.items():
            found = inputs[original] if isinstance(original, int) else original()
            results[i] = results[i] if found is None else found
        for x, place in grads_set:
            x._grad = None if place is None else results[place]
        for reference, i in recording.left_behind:
            if (held := reference()) is not None:
                held._view = outputs[i]
                guards.changed()
        if recording.differentiable:
            autograd.Node(autograd.CaptureBoundary(), (), [results[i] for i in recording.differentiable])
        for i, j, is_untracked in recording.bases:
            y, base = results[i], base_of(results[j])
            y._base, y._base_node = base, UNTRACKED if is_untracked else base._node
        if recording.layout == 0:
            return results[0]
        if recording.uses_containers:
            results += containers(args, kwargs)[::-1]
        result = nests.rebuild(recording.layout, results, sized.wanted if sized else ())
        if recording.has_effects and recording.state is not None:
            result, stored, changes = result
            recording.state.write(stored)
            for argument, place, value in changes:
                place.set(argument, value)
        return result


def _with_region_outputs(graph: Graph, symbols: Symbols | None) -> tuple[Graph, list[tuple[int, Spec]] | None]:
    """A graph with fixed sizes launches quickest if its outputs are those of its only region.

    Returns such a graph if it can, and for each of the old outputs the number of a new one and its own Spec.
    """
    if symbols is not None or len(graph.nodes) != 1 or isinstance(graph.nodes[0].contract, HostStep):
        return graph, None
    made = graph.nodes[0].outputs
    numbers = {view.storage: i for i, view in enumerate(made)}
    if any(view.base or view.storage not in numbers for view in graph.outputs):
        return graph, None
    picks = [(numbers[view.storage], view.spec) for view in graph.outputs]
    if len(picks) > len(made) or any(spec.extent != made[i].spec.extent for i, spec in picks):
        return replace(graph, outputs=tuple(made)), picks
    # Each output is a whole result, perhaps transposed or reshaped, so the region can give it as it is.
    (node,) = graph.nodes
    assert isinstance(node.contract, Region)
    inner = node.contract.graph
    region = Region(replace(inner, outputs=tuple(View(inner.outputs[i].storage, spec) for i, spec in picks)))
    return replace(graph, nodes=(replace(node, contract=region, outputs=graph.outputs),)), None


def record(
    fn: Callable[..., Any],
    layout: nests.Layout,
    inputs: Sequence[Matrix],
    specs: Sequence[Spec],
    numbers: Sequence[int],
    state: PythonState | None,
    symbolic: bool = False,
) -> Recording:
    """Call `fn` on stand-ins with those Specs. Nothing runs, and no Matrix from outside changes."""
    with MatrixTracer().active() as tracer:
        try:
            recording = _call(tracer, fn, layout, inputs, specs, numbers, state, symbolic)
        except BaseException as error:
            if state is not None:  # With symbolic sizes, the call is tried again.
                state.discard(keeps_appended=isinstance(error, Exception) and not symbolic)
            raise
        finally:
            tracer.undo_grads()
        if (held := _left_behind(tracer)) and state is not None:
            state.use_once("a Matrix that it stores where no replay can")
        outputs = recording.graph.outputs
        recording.left_behind = [(weakref.ref(x), i) for i, x in enumerate(held, len(outputs))]
        recording.graph = tracer.graph([*outputs, *(x._view for x in held)])
    for view in outputs:
        tracer.use(view.storage.engine)
    recording.engine = tracer.engine or default_engine()
    return recording


def _call(
    tracer: MatrixTracer,
    fn: Callable[..., Any],
    layout: nests.Layout,
    inputs: Sequence[Matrix],
    specs: Sequence[Spec],
    numbers: Sequence[int],
    state: PythonState | None,
    symbolic: bool,
) -> Recording:
    """A function of its own, so that the result and its tape are gone when it returns."""
    stand_ins = [Matrix(tracer.input(x.engine, spec)) for x, spec in zip(inputs, specs, strict=True)]
    for x, stand_in in zip(inputs, stand_ins, strict=True):
        tracer.arguments[id(stand_in)] = stand_in
        stand_in._requires_grad, stand_in._grad = x._requires_grad, x._grad
        if x._node is not None:
            autograd.Node(autograd.CaptureBoundary(), (), [stand_in])
        tracer.note_history(stand_in)
    args, kwargs = nests.rebuild(layout, stand_ins, numbers)
    caches = [x for x in nests.parts_of((args, kwargs)) if type(x) is LoggedCache]
    if state is None:
        leaves = nests.ResultLeaves(tracer, (), ())
        result_layout, has_effects = leaves.flatten(fn(*args, **kwargs)), False
    else:
        arguments = Arguments(args, kwargs, stand_ins)
        result = state.call(fn, args, kwargs, arguments.own, symbolic)
        effects = state.stored(tracer.guards), arguments.changes()
        leaves, has_effects = nests.ResultLeaves(tracer, state.outer, arguments.containers), any(effects)
        result_layout = leaves.flatten((result, *effects) if has_effects else result)
        state.close(tracer.guards, leaves.kept)
    places = {id(stand_in): i for i, stand_in in enumerate(stand_ins)}
    bases = _bases(tracer, leaves)
    rewritten = [places.get(id(x), x) for x, _, node, _ in tracer.histories.values() if x._node is not node]
    count, grads_read, grads_set = len(leaves.matrices), [], []
    for use in tracer.grads.values():
        owner: Owner = places.get(id(use.matrix), use.matrix)
        if use.was_read:
            grads_read.append((owner, None if use.before is None else use.before._spec))
        if not (use.was_read and use.matrix._grad is use.stand_in):
            grads_set.append((owner, None if use.matrix._grad is None else leaves.flatten(use.matrix._grad)))
    given = (use.stand_in for use in tracer.grads.values() if use.stand_in is not None)
    places |= {id(grad): i for i, grad in enumerate(given, len(stand_ins))}
    originals: dict[int, Callable[[], Matrix | None] | int] = {}
    for i, y in enumerate(leaves.matrices):
        require_values(y._view.storage)
        tracer.note_used([y])
        if id(y) in places or not tracer.has_made(y):
            originals[i] = places[id(y)] if id(y) in places else weakref.ref(y)
    differentiable = [i for i, y in enumerate(leaves.matrices[:count]) if y.requires_grad and i not in originals]
    whole = tracer.graph([y._view for y in leaves.matrices])
    logs = returned_logs(whole, leaves.matrices)
    tables = [(i, leaves.flatten(log.table)) for i, log in logs.items()]
    views = [(logs[i].rows if i in logs else y)._view for i, y in enumerate(leaves.matrices)]
    graph, needs_caches = Graph((), (), tuple(_compacted(tracer, views))), _needs_caches(tracer, whole, caches)
    return Recording(
        graph, tracer.guards, state, result_layout, has_effects, leaves.uses_given, leaves.numbers, originals,
        differentiable, rewritten, bases, grads_read, grads_set, tables, needs_caches, [], None,
    )  # fmt: skip


def _needs_caches(tracer: MatrixTracer, graph: Graph, caches: Sequence[Matrix]) -> bool:
    """Whether the function changes or gives out one of these arguments, or writes an outer cache, which may be one."""
    outer = (x._view.storage for x, *_ in tracer.histories.values() if caches and type(x) is LoggedCache)
    kept = graph.kept()
    return any(log_of(x) is None or x._view.storage in kept for x in caches) or not graph.written().isdisjoint(outer)


def _bases(tracer: MatrixTracer, leaves: nests.Leaves) -> list[tuple[int, int, bool]]:
    """Adds to the results each base that the caller can reach in another way than through one view of it."""
    results = list(leaves.matrices)
    uses = Counter(id(base_of(y)) for y in results)
    return [
        (i, leaves.flatten(base), y._base_node is UNTRACKED)
        for i, y in enumerate(results)
        if (base := base_of(y)) is not y
        and tracer.has_made(y)
        and (uses[id(base)] > 1 or id(base) in tracer.arguments or not tracer.has_made(base))
    ]


def _compacted(tracer: MatrixTracer, views: Sequence[View]) -> list[View]:
    """A result that is the only view of a larger tensor is copied out of it, since nobody can tell."""
    shared: Collection[Storage] = {view.storage for view in tracer.inputs}
    storages = [view.storage for view in views]
    if len(set(storages)) < len(storages):
        return list(views)
    return [
        Matrix(view).clone()._view
        if view.storage.tracer is tracer and view.storage not in shared and _is_part(view)
        else view
        for view in views
    ]


def _is_part(view: View) -> bool:
    return 2 * hint(view.spec.size) * view.dtype.itemsize <= hint(view.storage.nbytes) > 1 << 16


def _left_behind(tracer: MatrixTracer) -> list[Matrix]:
    """The Matrices that the function has stored out of sight, such as in a cache. The replay gives them values."""
    if tracer.survivors():
        gc.collect()
    held, arguments = tracer.survivors(), {view.storage for view in tracer.inputs}
    is_written = any(x._view.storage.version for x in held if x._view.storage not in arguments)
    if held and (is_written or tracer.guards.lost()):
        raise CaptureError(KEEPS_STATE)
    return held
