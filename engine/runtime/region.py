"""A region of a graph, lowered, scheduled and given memory, so that it runs with no Python for each operator.

With fixed sizes it keeps its arenas and records its command buffers once. Small arguments and results are copied to
and from the arenas, so that those buffers hold for every call. Large arguments that it writes, or reads only a part of,
are bound where they lie, and a few sets of command buffers are kept for their addresses.

With symbolic sizes it keeps no memory. Each call takes arenas of just its size, binds every argument where it lies, and
fills the sizes into the commands.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from pumice.engine.hooks.context import context, hooked
from pumice.engine.hooks.hook import GraphPart
from pumice.engine.ir import sizes
from pumice.engine.ir.contract import Contract
from pumice.engine.ir.dispatch import Narrowing, SemanticDispatch
from pumice.engine.ir.errors import OutOfMemoryError
from pumice.engine.ir.formulas import substitute
from pumice.engine.ir.graph import Extend, Graph
from pumice.engine.ir.spec import FLOAT16, Spec
from pumice.engine.ir.storage import NOWHERE, Storage, View
from pumice.engine.lowering.plan import Launch, Plan, make_plan
from pumice.engine.passes import memory
from pumice.engine.passes.schedule import Step, schedule
from pumice.engine.runtime.commands import Commands, Location, Table
from pumice.engine.runtime.constants import Constants
from pumice.engine.runtime.device_errors import ThreadRecords, is_record_storage, new_record
from pumice.engine.runtime.engine import Engine
from pumice.engine.runtime.growth import extended
from pumice.engine.runtime.timing import program_of
from pumice.engine.vulkan.bridge import COPY
from pumice.engine.vulkan.pool import footprint
from pumice.engine.vulkan.queue import SUBMIT_SECONDS

MAX_RECORDED = 8  # sets of command buffers, each for one set of addresses
_LARGE = 1 << 16  # bytes: an argument under this costs less to copy than a new address does to record
# Growing the pool takes as long as several runs. After this many runs that were each the largest yet, with no clearly
# smaller one between them, the pool grows by half ahead of them.
_RISES = 4

Evaluate: TypeAlias = Callable[[Any], Any]


class Sizes(NamedTuple):
    """What the formulas of a dynamic executable give for one call."""

    numbers: tuple[int, ...]  # the Table's
    wanted: tuple[Any, ...]  # the caller's own
    evaluator: Callable[[], Evaluate]  # for any other formula; slow


class CompiledRegion:
    def __init__(
        self, engine: Engine, graph: Graph, table: Table | None, direct: Collection[int], saves_memory: bool
    ) -> None:
        """`table` is None for fixed sizes. The outputs numbered in `direct` are not copied, but computed in place."""
        self.engine, self.graph = engine, graph
        written = graph.written()
        self.read = {view.storage for node in (*graph.hoisted, *graph.nodes) for view in node.inputs}
        self.written_state = frozenset(storage for storage in written if storage.address != NOWHERE)
        self.written_inputs = tuple(i for i, view in enumerate(graph.inputs) if view.storage in written)
        used = [i for i, view in enumerate(graph.inputs) if view.storage in self.read]
        self._bound_inputs = used if table else _worth_binding(graph, used, written)
        self._bound_outputs = [i for i in range(len(graph.outputs)) if table or i in direct]
        bound = [*(graph.inputs[i] for i in self._bound_inputs), *(graph.outputs[i] for i in self._bound_outputs)]
        records = {node: new_record(engine, _overflowed, _narrowings(node)) for node in graph.nodes if _narrows(node)}
        shared = [*(one.storage for one in records.values()), *(s for s in self.read if is_record_storage(engine, s))]
        self._records = ThreadRecords(engine, shared) if shared else None
        # A call gives these addresses in order: the calling thread's error records, the bound tensors, and the arenas.
        given = [*shared, *(view.storage for view in bound)]
        self._locations = {storage: Location(base) for base, storage in enumerate(given)}

        edge = [graph.inputs[i].storage for i in used]
        boundary = memory.Boundary(edge, graph.kept() | written.intersection(edge), frozenset())
        plan = functools.cache(functools.partial(_symbolic_plan, engine)) if table else engine.plan
        plans = {n: plan(n.contract, tuple([view.spec for view in n.inputs]), n in records) for n in graph.nodes}
        budget = math.inf
        if saves_memory:
            plans, budget = memory.fit_scratch(engine, plans, boundary)
        scheduled = schedule(graph, plans, records)
        self._steps = [step for step in scheduled.steps if step.plan.dispatches or not table]
        self._constants = Constants(engine, graph.hoisted, scheduled.prepacked)
        budget -= sum(sizes.hint(view.storage.nbytes) for view in bound)
        boundary = replace(boundary, elsewhere=self._locations.keys())
        arenas, places = memory.plan_memory(engine, scheduled.steps, boundary, budget)
        self._locations |= {storage: Location(len(given) + at[0], at[1]) for storage, at in places.items()}

        self._specs = [view.spec for view in graph.outputs]
        self.arenas: tuple[Storage, ...] = ()
        self._commands: Commands | None = None
        self._recorded: dict[tuple[int, ...], list[GraphPart]] = {}
        self._latest: tuple[Sequence[int], Sequence[Step]] = (), ()  # a call's numbers, and the steps for them
        if table:
            constant = self._constants.plans()
            engine.pipelines.build(d for one in (*constant, *(s.plan for s in self._steps)) for d in one.dispatches)
            engine.link(constant)
            self._commands = Commands(engine, self._steps, self._locations, table)
            self._work = table.add(step.plan.work for step in self._steps)
            self._new = table.add([*(view.storage.nbytes for view in graph.outputs), *arenas])
            self._extended = _extended_inputs(graph) + [None] * len(arenas)
            self._largest = self._rises = self._reserved = self._submission = 0
        else:
            engine.link([*self._constants.plans(), *(step.plan for step in self._steps)])
            self.arenas = tuple(map(engine.allocate, arenas))
            self._plan_copies(len(given))

    def _plan_copies(self, bound: int) -> None:
        def copies(views: Sequence[View]) -> list[tuple[int, int, int]]:
            located = ((i, view, self._locations.get(view.storage)) for i, view in enumerate(views))
            return [
                (i, self.arenas[at.base - bound].address + at.offset, view.spec.extent)
                for i, view, at in located
                if at is not None and at.base >= bound and view.spec.extent
            ]

        self._copies_in, self._copies_out = copies(self.graph.inputs), copies(self.graph.outputs)
        self._copies_back = [copy for copy in self._copies_in if copy[0] in self.written_inputs]
        # The direct outputs of the last call, then their storages; and their addresses.
        self._direct: list[Any] = []
        self._direct_addresses: tuple[int, ...] = ()
        self._unshared = [_UNSHARED] * len(self._bound_outputs) + [_UNSHARED + 1] * len(self._bound_outputs)
        self._copied_outputs = [(i, spec) for i, spec in enumerate(self._specs) if i not in self._bound_outputs]
        self._seen: Counter[tuple[int, ...]] = Counter()
        self._parts = None if bound else self._record(())

    def work(self, sized: Sizes | None) -> int:
        """An estimate, in floating-point operations. Without sizes it is for those that the kernels were chosen for."""
        if sized is None:
            return sum(sizes.hint(step.plan.work) for step in self._steps)
        return sum([sized.numbers[i] for i in self._work])

    def launches(self) -> Sequence[Launch]:
        """For tools. Their addresses are those of a recent call, or else mean nothing."""
        if self._recorded:
            return [launch for part in next(reversed(self._recorded.values())) for launch in part.launches]
        return self._launches([0] * (1 + len(self._locations)), self._specialized(sizes.hint), sizes.hint)

    def run(self, inputs: Sequence[View]) -> list[View]:
        """With fixed sizes. The inputs have the Specs of the graph's.

        All of it enters the batch under the lock, so calls from several threads cannot meet in the arenas.
        """
        engine = self.engine
        with engine.queue.lock:
            if self._constants.epoch != engine.epoch:
                self._constants.refresh()
            if (parts := self._parts) is None:
                outputs, parts = self._bind(inputs)
            else:
                outputs = []
                for spec in self._specs:
                    outputs.append(engine.output(spec))
            before: list[int] = []
            after: list[int] = []
            for i, address, size in self._copies_in:
                before += COPY, inputs[i].storage.address + inputs[i].base, address, size
            for i, address, size in self._copies_out:
                after += COPY, address, outputs[i].storage.address, size
            for i, address, size in self._copies_back:
                after += COPY, address, inputs[i].address, size
            try:
                engine.launch_graph(parts, before, after)
                submission = engine.queue.submit()
                for i, _, _ in self._copies_out:
                    outputs[i].storage.made = submission
                return outputs
            finally:  # after Ctrl-C or an error too, since the writes may be in the batch
                for i in self.written_inputs:
                    inputs[i].storage.touch()
                for storage in self.written_state:
                    storage.touch()

    def _bind(self, inputs: Sequence[View]) -> tuple[list[View], list[GraphPart]]:
        """The outputs of a call with fixed sizes, and the command buffers for its addresses."""
        count = len(self._bound_outputs)
        if (references := list(map(sys.getrefcount, self._direct))) != self._unshared:
            self._renew_direct(references)
        outputs = self._direct[:count]
        for view in outputs:
            view.storage.version += 1  # Nothing else holds it, so no graph watches it.
        for i, spec in self._copied_outputs:
            outputs.insert(i, self.engine.output(spec))
        bases = self._addresses(inputs) + self._direct_addresses
        if (parts := self._recorded.get(bases)) is not None:
            return outputs, parts
        if len(self._seen) >= 16 * MAX_RECORDED:
            self._seen.clear()
        self._seen[bases] += 1
        seconds = [step.plan.seconds for step in self._steps]
        # Recording costs several times what one launch does, so addresses must show that they come again.
        if not self._recorded or self._seen[bases] > 2 or max(seconds, default=0) > SUBMIT_SECONDS:
            return outputs, self._record(bases)
        self._commands = self._commands or Commands(self.engine, self._steps, self._locations, Table())
        addresses = [*bases, *(arena.address for arena in self.arenas)]
        launches = self._launches(addresses, self._steps, _itself) if hooked and context.hooks else []
        programs = self._commands.programs((), seconds, len(addresses))
        return outputs, [GraphPart(program, [0, *addresses], launches[steps]) for program, steps in programs]

    def _renew_direct(self, references: Sequence[int]) -> None:
        """Give new memory to each direct output that something still holds."""
        views, count = [], len(self._bound_outputs)
        for k, i in enumerate(self._bound_outputs):
            is_free = references[k::count] == self._unshared[k::count]
            views.append(self._direct[k] if is_free else self.engine.output(self._specs[i]))
        storages = [view.storage for view in views]
        self._direct, self._direct_addresses = [*views, *storages], tuple([one.address for one in storages])

    def _addresses(self, inputs: Sequence[View]) -> tuple[int, ...]:
        addresses = tuple([(view := inputs[i]).storage.address + view.base for i in self._bound_inputs])
        return self._records.addresses + addresses if self._records else addresses

    def _record(self, bases: tuple[int, ...]) -> list[GraphPart]:
        launches = self._launches([*bases, *(arena.address for arena in self.arenas)], self._steps, _itself)
        if len(self._recorded) >= MAX_RECORDED:
            self._seen.pop(oldest := next(iter(self._recorded)), None)
            del self._recorded[oldest]
        with self.engine.queue.lock:
            parts = self._recorded[bases] = self._command_buffers(launches)
        return parts

    def _command_buffers(self, launches: Sequence[Launch]) -> list[GraphPart]:
        """One for each submit, so that none keeps the device busy for long."""
        runs: list[list[Launch]] = []
        seconds = 0.0
        for launch in launches:
            if not runs or seconds + launch.plan.seconds > SUBMIT_SECONDS:
                runs.append([])
                seconds = 0.0
            runs[-1].append(launch)
            seconds += launch.plan.seconds
        record = self.engine.queue.record
        return [GraphPart(record([(program_of(one.plan), one.addresses) for one in run]), (), run) for run in runs]

    def run_sized(self, inputs: Sequence[View], sized: Sizes) -> list[View]:
        """With symbolic sizes. The results have the graph's own Specs, so only their Storage is of use."""
        engine, queue, numbers = self.engine, self.engine.queue, sized.numbers
        assert self._commands is not None
        rate = Plan.rate(engine.device)
        seconds = [numbers[i] / rate for i in self._work]
        is_long = max(seconds, default=0) > SUBMIT_SECONDS  # then linking the plan cuts its dispatches
        with queue.lock:
            if self._constants.epoch != engine.epoch:
                self._constants.refresh()
            self._reserve(max([numbers[i] for i in self._new], default=0))
            new = [
                engine.allocate(numbers[i]) if j is None else extended(inputs[j], numbers[i])
                for i, j in zip(self._new, self._extended, strict=True)
            ]
            bases = [*self._addresses(inputs), *[storage.address for storage in new]]
            # A loop that does not wait for each call is bound by the host, so another thread records its commands.
            is_ahead = self._submission > queue.finished
            programs = self._commands.programs(numbers, seconds, len(bases), is_ahead)
            try:
                if is_long:
                    launches = self._sized_launches(bases, sized)
                    engine.link([launch.plan for launch in launches])
                    engine.launch_graph(self._command_buffers(launches), [], [])
                elif hooked and context.hooks:
                    launches = self._sized_launches(bases, sized)
                    engine.launch_graph(
                        [GraphPart(one, [0, *bases], launches[steps]) for one, steps in programs], [], []
                    )
                else:
                    for program, _ in programs:
                        queue.launch(program, [0, *bases])
                        queue.submit(is_ahead)
                self._submission = queue.submit()
                for storage in new:
                    storage.made = self._submission
                return list(map(View, new, self._specs))
            finally:
                for storage in (*self.written_state, *[inputs[i].storage for i in self.written_inputs]):
                    storage.touch()

    def _reserve(self, size: int) -> None:
        self._rises = self._rises + 1 if size > self._largest else 0 if size < self._largest * 0.9 else self._rises
        self._largest = max(self._largest, size)
        if self._rises >= _RISES and size > self._reserved:
            self._reserved = size * 3 // 2
            with contextlib.suppress(OutOfMemoryError):
                pool, size = self.engine.pool, footprint(self._reserved, self.engine.red_zone)
                pool.returned.append((pool.take(size), size))

    def _sized_launches(self, bases: Sequence[int], sized: Sizes) -> list[Launch]:
        value_of = functools.cache(sized.evaluator())
        if self._latest[0] != sized.numbers:
            self._latest = sized.numbers, self._specialized(value_of)
        return self._launches(bases, self._latest[1], value_of)

    def _specialized(self, value_of: Evaluate) -> list[Step]:
        """The steps with plans for one call's sizes: the same kernels, with numbers in place of formulas."""
        plans = {plan: plan.specialized(value_of) for plan in dict.fromkeys(step.plan for step in self._steps)}
        return [replace(step, plan=plans[step.plan]) for step in self._steps]

    def _launches(self, bases: Sequence[int], steps: Sequence[Step], value_of: Evaluate) -> list[Launch]:
        """The steps as hooks see them. Their Storage owns no memory, so keeping them keeps no argument alive."""

        @functools.cache
        def placed(storage: Storage) -> Storage:
            at = self._locations.get(storage)
            if at is None and storage.address != NOWHERE and storage.engine is not None:
                return storage
            address = storage.address if at is None else bases[at.base] + value_of(at.offset)
            return Storage(self.engine, value_of(storage.nbytes), address)

        def shown(views: Sequence[View]) -> tuple[View, ...]:
            if value_of is _itself:
                return tuple([View(placed(view.storage), view.spec, view.base) for view in views])
            return tuple([View(placed(v.storage), substitute(v.spec, value_of), value_of(v.base)) for v in views])

        def semantics(node: SemanticDispatch | None) -> tuple[SemanticDispatch, ...]:
            parts = () if node is None else node.parts or (node,)
            if value_of is _itself:
                return parts
            return tuple(
                SemanticDispatch(substitute(one.contract, value_of), shown(one.inputs), shown(one.outputs), one.origin)
                for one in parts
            )

        launches = []
        for step in steps:
            inputs, written = shown(step.inputs), shown(step.written)
            operands = (*inputs, *written[: len(step.outputs)])
            addresses = (*[view.address for view in operands], *[placed(extra).address for extra in step.extras])
            launches.append(Launch(step.plan, semantics(step.node), inputs, written, addresses))
        return launches


def _extended_inputs(graph: Graph) -> list[int | None]:
    """For each output, the input that it extends, if any."""
    places = {view.storage: i for i, view in enumerate(graph.inputs)}
    extends = (node for node in graph.nodes if isinstance(node.contract, Extend))
    sources = {node.outputs[0].storage: places[node.inputs[0].storage] for node in extends}
    return [sources.get(view.storage) for view in graph.outputs]


def _symbolic_plan(engine: Engine, contract: Contract, inputs: Sequence[Spec], watches_overflow: bool) -> Plan:
    """The engine's own cache is for plans that can run as they are."""
    return make_plan(engine, contract, inputs, watches_overflow=watches_overflow)


def _narrows(node: SemanticDispatch) -> bool:
    """Whether it stores in float16 what the program computes in float32."""
    return node.narrowing is not None and any(view.dtype == FLOAT16 for view in node.outputs)


def _narrowings(node: SemanticDispatch) -> list[Narrowing]:
    return [part.narrowing for part in node.parts or (node,) if part.narrowing is not None]


def _overflowed(narrowings: Sequence[Narrowing], details: object) -> Exception | None:
    return [one.overflowed() for one in narrowings][-1]


def _itself(value: Any) -> Any:
    return value


(_UNSHARED,) = map(sys.getrefcount, [object()])  # for what a list alone holds


def _worth_binding(graph: Graph, used: Sequence[int], written: Collection[Storage]) -> list[int]:
    """The inputs that a copy would serve badly, or could not serve."""
    elements: Counter[Storage] = Counter()
    for node in graph.nodes:
        for view in node.inputs:
            elements[view.storage] += view.spec.size

    def is_worth(view: View) -> bool:
        is_partly_read = 2 * elements[view.storage] < view.spec.size
        is_plain = view.spec.is_dense and not view.spec.offset
        return not is_plain or (view.spec.extent >= _LARGE and (view.storage in written or is_partly_read))

    return [i for i in used if is_worth(graph.inputs[i])]
