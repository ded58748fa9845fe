"""`pumice selftest`: every contract's samples on every kernel variant that a device has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pumice.engine.context import attended
from pumice.engine.contract import CONTRACTS
from pumice.engine.devices import Device, choose_device
from pumice.engine.dispatch import Launch
from pumice.engine.engine import Engine
from pumice.engine.spec import FLOAT16, FLOAT32, FLOAT64, DType
from pumice.engine.tuning import Choice
from pumice.ml.samples import BadSample, Sample
from pumice.ml.selfcheck import dtypes_of, run_fused, run_sample
from pumice.tracing.reports import Report, counted

_SLACK = 256
_LISTED = 20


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
        if self.disable:
            yield f"To turn off the variants that fail, set PUMICE_DISABLE={','.join(self.disable)}"
        if self.unavoidable:
            yield f"No variant gets these right: {', '.join(self.unavoidable)}"


def run_all(device: int | str | Device | None, only: Sequence[str], progress: bool) -> SelftestReport:
    from tqdm import tqdm

    owners = {name: contract for name, contract in CONTRACTS.items() if "samples" in vars(contract)}
    if unknown := [name for name in only if name not in owners]:
        raise ValueError(f"selftest: {unknown[0]!r} has no samples. These have: {', '.join(sorted(owners))}")
    chosen = choose_device(device)
    cases = [
        (sample, floats)
        for name in only or owners
        for sample in owners[name].samples()
        if not isinstance(sample, BadSample)
        for floats in (FLOAT32, FLOAT16, FLOAT64)[: 3 if any(one.dtype is None for one in sample.draws()) else 1]
        if dtypes_of(sample, floats) & {"float16", "float64"} <= chosen.features
    ]
    tester = _Tester(chosen)
    with attended((), ()), tester.engines:
        for sample, floats in tqdm(cases, "selftest", unit="sample", leave=False) if progress else cases:
            tester.try_variants(sample, floats)
    return SelftestReport(
        chosen.name,
        chosen.driver,
        tester.runs,
        tuple(sorted(tester.variants)),
        tuple(tester.failures),
        tuple(sorted(tester.disable)),
        tuple(sorted(tester.unavoidable)),
    )


def _name(choice: Choice, variant: str | None = None) -> str:
    return f"{choice.family}/{variant or choice.chosen}"


@dataclass
class _Run:
    launches: list[Launch] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @property
    def choices(self) -> list[Choice]:
        return [choice for launch in self.launches for choice in launch.plan.choices]


class _Tester:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.engines = contextlib.ExitStack()
        self.runs = 0
        self.variants: set[str] = set()
        self.failures: list[Failure] = []
        self.disable: set[str] = set()
        self.unavoidable: set[str] = set()
        self._engine: Engine | None = None

    @property
    def engine(self) -> Engine:
        """A new one after a variant has lost the device."""
        if self._engine is None or self._engine.queue.failure is not None:
            self._engine = self.engines.enter_context(Engine(self.device))
            self._engine.slack = _SLACK
        return self._engine

    def try_variants(self, sample: Sample, floats: DType) -> None:
        runs = [self.run(sample, floats, None)]
        # From the plans and not the launches, since the first variant may be one that does not even compile.
        choices = [choice for plan in self.engine.plans.values() for choice in plan.choices] + runs[0].choices
        others = {
            _name(choice, variant): None
            for choice in choices
            for variant in self.engine.tuning.allowed(choice.family, choice.variants)
            if variant != choice.chosen
        }
        runs += [self.run(sample, floats, variant) for variant in others]
        failures = [failure for run in runs for failure in run.failures]
        self.failures += dict.fromkeys(failures)
        passed = [run for run in runs if not run.failures]
        innocent = {_name(choice) for run in passed for choice in run.choices}
        for failure in failures:
            if passed:
                self.disable.update([name for name in failure.variants if name not in innocent] or failure.variants)
            else:
                self.unavoidable.add(failure.contract)

    def run(self, sample: Sample, floats: DType, variant: str | None) -> _Run:
        engine, run = self.engine, _Run()
        engine.tuning.forced = {variant} if variant else set()
        engine.forget_plans()
        self.runs += 1
        try:
            checkers = [run_sample(sample, floats, engine).checker]
            if any(launch.plan.contract and launch.plan.contract.fusion == "anchor" for launch in checkers[0].launches):
                checkers.append(run_fused(sample, floats, engine))
        except (RuntimeError, MemoryError) as error:
            last = list(engine.plans.values())[-1:]
            names = (variant,) if variant else tuple(_name(choice) for plan in last for choice in plan.choices)
            problem = f"{type(error).__name__}: {error}"
            run.failures.append(Failure(repr(sample), floats.name, sample.function.__name__, (), names, problem))
            return run
        for checker in checkers:
            run.launches += checker.launches
            for launch, problem in checker.findings:
                plan = launch.plan
                kernels = tuple(dict.fromkeys(dispatch.kernel.name for dispatch in plan.dispatches))
                names = tuple(dict.fromkeys(_name(choice) for choice in plan.choices if len(choice.variants) > 1))
                run.failures.append(Failure(repr(sample), floats.name, plan.label, kernels, names, problem))
        self.variants.update(map(_name, run.choices))
        return run
