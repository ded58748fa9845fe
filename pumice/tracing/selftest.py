"""`pumice selftest`: every contract's samples on every kernel variant that a device has."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tqdm import tqdm

from pumice.engine.hooks.context import context, only_hooks
from pumice.engine.ir.contract import CONTRACTS
from pumice.engine.ir.spec import DType
from pumice.engine.lowering.plan import Plan, make_plan
from pumice.engine.lowering.tuning import Choice
from pumice.engine.runtime.engine import Engine
from pumice.engine.traces.checking import Checker
from pumice.engine.vulkan.devices import Device, choose_device
from pumice.ml import load_contracts
from pumice.ml.samples import Sample
from pumice.tracing.dry_run import DryChecker, DryEngine
from pumice.tracing.reports import Report, counted
from pumice.tracing.selfcheck import cases_of, dtypes_of, run_all_ways

_RED_ZONE = 256
_LISTED = 20
_RARE_SAMPLES = 2  # for each dtype, on a variant that no size like the sample's would take


@dataclass(frozen=True)
class Failure:
    sample: str
    dtype: str
    contract: str
    kernels: tuple[str, ...]
    variants: tuple[str, ...]
    problem: str


@dataclass(frozen=True)
class SelftestReport(Report):
    device: str
    driver: str
    runs: int
    variants: tuple[str, ...]  # that ran
    failures: tuple[Failure, ...]
    disable: tuple[str, ...]  # for PUMICE_DISABLE: variants that failed where another one passed
    unavoidable: tuple[str, ...]  # contracts that failed however they were run
    left_out: tuple[str, ...]  # the self-check's verdicts against features, whose variants therefore did not run

    @property
    def ok(self) -> bool:
        return not self.failures

    def lines(self) -> Iterator[str]:
        for failure in self.failures[:_LISTED]:
            variants = f"; variant {', '.join(failure.variants)}" if failure.variants else ""
            yield f"{failure.contract} in {failure.sample}, {failure.dtype}"
            yield from (f"  {line}" for line in failure.problem.splitlines()[:5])
            yield f"  kernel {', '.join(failure.kernels) or 'unknown'}{variants}"
        if len(self.failures) > _LISTED:
            yield f"and {len(self.failures) - _LISTED:,} more, which --json lists"
        yield (
            f"{self.device}, driver {self.driver}: {counted(self.runs, 'run')} of samples on "
            f"{counted(len(self.variants), 'variant')}, {len(self.failures) or 'none'} wrong."
        )
        yield from (f"The self-check found {verdict}." for verdict in self.left_out)
        if self.disable:
            yield f"To turn off the variants that fail, set PUMICE_DISABLE={','.join(self.disable)}"
        if self.unavoidable:
            yield f"No variant gets these right: {', '.join(self.unavoidable)}"


def selftest(
    device: int | str | Device | None = None, *, only: Sequence[str] = (), progress: bool = False
) -> SelftestReport:
    """Run every contract's samples on every kernel variant of a device, and report what it gets wrong.

    `only` names contracts to keep to.
    """
    load_contracts()
    only = [only] if isinstance(only, str) else only
    owners = {name: contract for name, contract in CONTRACTS.items() if "samples" in vars(contract)}
    if unknown := [name for name in only if name not in owners]:
        raise ValueError(f"selftest: {unknown[0]!r} has no samples. These have: {', '.join(sorted(owners))}")
    chosen = choose_device(device)
    cases = [
        (sample, floats)
        for name in only or owners
        for sample, floats in cases_of(owners[name])
        if dtypes_of(sample, floats) & {"float16", "float64"} <= chosen.features
    ]
    tester = _Tester(chosen)
    with only_hooks(), tester.engines:
        passes = {"selftest": tester}
        if chosen.kind != "cpu":  # A CPU driver compiles a kernel only when it runs.
            passes = {"listing kernels": _DryTester(tester), **passes}
        for title, one in passes.items():
            for sample, floats in tqdm(cases, title, unit="sample", leave=False) if progress else cases:
                one.try_variants(sample, floats)
    return SelftestReport(
        chosen.name,
        chosen.driver,
        tester.runs,
        tuple(sorted(tester.variants)),
        tuple(tester.failures),
        tuple(sorted(name for name in tester.disable if not tester.disable.intersection(_prefixes(name)[:-1]))),
        tuple(sorted(tester.unavoidable)),
        tuple(str(one) for one in choose_device(chosen).verdicts.values() if one.is_bad),
    )


def _name(choice: Choice, variant: str | None = None) -> str:
    return f"{choice.family}/{variant or choice.chosen}"


def _prefixes(name: str) -> list[str]:
    """The names that cover a variant, widest first, short of its whole family."""
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(2, len(parts) + 1)]


def _kernel(name: str) -> str:
    """A variant's family, kernel and tile. The rest of its name changes only how the work is divided."""
    return "/".join(name.split("/")[:3])


@dataclass
class _Run:
    plans: list[Plan] = field(default_factory=list)  # not only those that ran: one may have failed to compile
    failures: list[Failure] = field(default_factory=list)

    @property
    def choices(self) -> list[Choice]:
        return [choice for plan in self.plans for choice in plan.choices]


class _Tester:
    checker = Checker

    def __init__(self, device: Device) -> None:
        self.device = device
        self.engines = contextlib.ExitStack()
        self.runs = 0
        self.variants: set[str] = set()
        self.failures: list[Failure] = []
        self.disable: set[str] = set()
        self.unavoidable: set[str] = set()
        self._engine: Engine | None = None
        self._rare: Counter[tuple[str, DType]] = Counter()

    @property
    def engine(self) -> Engine:
        """The engine, which is replaced if a variant has lost the device."""
        if self._engine is None or self._engine.queue.failure is not None:
            self._engine = self.engines.enter_context(Engine(self.device))
            self._engine.red_zone = _RED_ZONE
        return self._engine

    def try_variants(self, sample: Sample, floats: DType) -> None:
        runs = [self.run(sample, floats, None)]
        runs += [self.run(sample, floats, variant) for variant in self.others(runs[0].plans, floats)]
        failures = [failure for run in runs for failure in run.failures]
        self.failures += dict.fromkeys(failures)
        passed = [run for run in runs if not run.failures]
        innocent = {prefix for run in passed for choice in run.choices for prefix in _prefixes(_name(choice))}
        for failure in failures:
            if passed:
                # Disable the widest name that never passed, since other sizes would take a sibling with the same fault.
                guilty = [[p for p in _prefixes(name) if p not in innocent][:1] for name in failure.variants]
                self.disable.update([name for names in guilty for name in names] or failure.variants)
            else:
                self.unavoidable.add(failure.contract)

    def others(self, plans: Sequence[Plan], floats: DType) -> list[str]:
        """The variants that these plans might have taken, then those that only other sizes would."""
        engine = self.engine

        def offered(plans: Sequence[Plan]) -> list[str]:
            choices = [choice for plan in plans for choice in plan.choices]
            return [
                _name(choice, variant)
                for choice in choices
                for variant in engine.tuning.allowed(choice.family, choice.variants)
                if variant != choice.chosen
            ]

        found = list(dict.fromkeys(offered(plans)))
        kernels = {_kernel(name) for name in (*found, *(_name(choice) for plan in plans for choice in plan.choices))}
        # A family that is forced by name offers all that it has.
        engine.tuning.forced = {choice.family for plan in plans for choice in plan.choices}
        for name in offered([make_plan(engine, p.contract, p.inputs) for p in plans if p.contract and p.choices]):
            if _kernel(name) not in kernels and self._rare[_kernel(name), floats] < _RARE_SAMPLES:
                kernels.add(_kernel(name))
                self._rare[_kernel(name), floats] += 1
                found.append(name)
        return found

    def run(self, sample: Sample, floats: DType, variant: str | None) -> _Run:
        engine, run = self.engine, _Run()
        context.engine = engine  # for samples that make their own Matrices
        engine.tuning.forced = {variant} if variant else set()
        engine.forget_plans()
        self.runs += 1
        try:
            checkers = run_all_ways(sample, floats, engine, self.checker)
        except (RuntimeError, MemoryError) as error:
            run.plans = list(engine.plans.values())
            last = run.plans[-1:]
            names = (variant,) if variant else tuple(_name(choice) for plan in last for choice in plan.choices)
            problem = f"{type(error).__name__}: {error}"
            run.failures.append(Failure(repr(sample), floats.name, sample.function.__name__, (), names, problem))
            return run
        run.plans = list(engine.plans.values())
        for checker in checkers:
            for launch, problem in checker.findings:
                plan = launch.plan
                kernels = tuple(dict.fromkeys(dispatch.kernel.name for dispatch in plan.dispatches))
                names = tuple(dict.fromkeys(_name(choice) for choice in plan.choices))
                run.failures.append(Failure(repr(sample), floats.name, plan.label, kernels, names, problem))
        self.variants.update(map(_name, run.choices))
        return run


class _DryTester(_Tester):
    checker = DryChecker

    def __init__(self, tester: _Tester) -> None:
        super().__init__(tester.device)
        self._dry_engine = tester.engines.enter_context(DryEngine(tester.engine))
        self._dry_engine.red_zone = _RED_ZONE

    @property
    def engine(self) -> Engine:
        return self._dry_engine

    def try_variants(self, sample: Sample, floats: DType) -> None:
        with contextlib.suppress(ValueError, LookupError):  # a sample may read a result, and those are noise here
            super().try_variants(sample, floats)
