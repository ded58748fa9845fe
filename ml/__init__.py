"""Matrix, operators, autograd, capture, nn and optim."""

import importlib

# Matrix and the operators import each other, which works when Matrix comes first.
from pumice.ml import matrix as matrix
from pumice.ml import ops


def load_contracts() -> None:
    """Importing a module is what registers its contracts. A program imports only those that it uses."""
    import pkgutil

    for module in (*(f"ops.{family.name}" for family in pkgutil.iter_modules(ops.__path__)), "custom", "optim"):
        importlib.import_module(f"{__name__}.{module}")
