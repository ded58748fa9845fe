"""A pytest plugin that runs only --sample N of the selected tests, drawn with the suite's seed."""

import os
import random

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", type=int, default=0, help="how many tests to run; 0 runs all")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if 0 < (count := config.getoption("sample")) < len(items):
        print(f"\nRunning {count} of {len(items)} selected tests.")
        drawn = random.Random(os.environ["PUMICE_TEST_SEED"]).sample(range(len(items)), count)
        items[:] = [items[place] for place in sorted(drawn)]
