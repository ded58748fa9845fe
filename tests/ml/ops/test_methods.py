"""Matrix declares its methods, and ml/ops binds them."""

import inspect

import pytest

import pumice as pm
from pumice.ml.ops.methods import METHODS

pytestmark = pytest.mark.host


def test_every_declared_method_has_a_body():
    def empty(self): ...

    def documented(self):
        """Nothing."""

    bodies = {empty.__code__.co_code, documented.__code__.co_code}
    methods = {name: one for name, one in vars(pm.Matrix).items() if inspect.isfunction(one)}
    assert [name for name, one in methods.items() if one.__code__.co_code in bodies] == []
    assert {name for name, one in methods.items() if inspect.unwrap(one).__code__.co_code in bodies} == set(METHODS)


@pytest.mark.parametrize("name", [name for name in METHODS if not name.startswith("__")])
def test_a_method_takes_the_arguments_that_it_declares(name):
    def after_self(function):
        return [(one.name, one.kind, one.default) for one in inspect.signature(function).parameters.values()][1:]

    assert after_self(getattr(pm.Matrix, name)) == after_self(METHODS[name])


def test_a_method_keeps_its_declared_docstring():
    assert (
        pm.Matrix.max.__doc__.startswith("The largest values, without their indices")
        and pm.Matrix.max.__name__ == "max"
    )
