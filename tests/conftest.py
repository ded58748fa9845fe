import contextlib
import dataclasses
import gc
import logging
import os

import pytest
import torch

import pumice as pm
from pumice.engine.hooks.context import context
from pumice.engine.vulkan import bridge, devices
from pumice.ml import load_contracts

pytest.register_assert_rewrite("helpers")
load_contracts()
# The tests must see a faulty kernel, which the self-check would replace. Its own tests turn it on.
os.environ["PUMICE_SELF_CHECK"] = "0"

import helpers  # noqa: E402

torch.set_num_threads(1)
logging.getLogger("pumice").setLevel(logging.ERROR)


def at_minimum(index, raw, describe=devices._device):
    """The least that Vulkan promises, on a device that takes a GPU's kernels."""
    limits = devices.Limits(
        binding_range=128 << 20,
        bindings=4,
        allocation=1 << 30,
        shared_memory=16 << 10,
        invocations=128,
        grid=65_535,
    )
    nothing = {"features": frozenset(), "emulated": frozenset(), "fragment": (), "integer_fragment": ()}
    return dataclasses.replace(describe(index, raw), kind="integrated", limits=limits, **nothing)


if os.environ.get("PUMICE_TEST_MINIMUM"):
    devices._device = at_minimum


def seed_line():
    if helpers.FULL:
        return "long lists of cases: all of each (PUMICE_TEST_FULL is set)"
    return (
        f"long lists of cases: sampled with seed {helpers.SEED}. "
        f"Repeat with PUMICE_TEST_SEED={helpers.SEED}, or run them whole with PUMICE_TEST_FULL=1."
    )


def pytest_report_header():
    return seed_line()


def pytest_terminal_summary(terminalreporter, exitstatus):
    """A quiet run has no header, and a failure is of little use without its seed."""
    if exitstatus == pytest.ExitCode.TESTS_FAILED:
        terminalreporter.write_line(seed_line())


def pytest_collection_finish():
    """PyTorch's millions of objects would make each full collection, and captures ask for some, take a second."""
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, default=0, help="how many of the selected tests to run; 0 runs all")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        dtype = getattr(item, "callspec", None) and item.callspec.params.get("dtype")
        if str(dtype) not in ("float16", "float64") and not item.get_closest_marker("needs"):
            item.add_marker(pytest.mark.plain)
            if not item.get_closest_marker("host"):
                item.add_marker(pytest.mark.portable)
    yield  # -m and -k select
    if count := config.getoption("sample"):
        items[:] = helpers.some(items, count)


@pytest.fixture(autouse=True)
def clean_validation():
    """With PUMICE_VALIDATE=1, anything that the validation layers say fails the test."""
    yield
    said = bridge.validation_messages()
    assert not said, said


@pytest.fixture
def engine():
    """The default engine, for a test that says so."""
    return pm.default_engine()


@pytest.fixture
def use():
    """`use(helpers.engine_like(...))` makes that engine the default for the rest of the test."""
    with contextlib.ExitStack() as stack:

        def use(engine):
            stack.callback(setattr, context, "engine", context.engine)
            context.engine = engine
            return engine

        yield use


@pytest.fixture(scope="session", autouse=True)
def red_zone():
    """Lets every check see writes past the end of an output."""
    pm.default_engine().red_zone = helpers.RED_ZONE
