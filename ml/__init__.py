"""Matrix, operators, autograd, capture, nn and optim."""

import importlib
import sys

# Matrix and the operators import each other, which works when Matrix comes first.
from pumice.ml import ops
from pumice.ml.core import matrix

sys.modules[f"{__name__}.matrix"] = matrix  # the module that the pickles of release 0.1 name


def load_contracts() -> None:
    """Importing a module is what registers its contracts. A program imports only those that it uses."""
    import pkgutil

    for module in (*(f"ops.{family.name}" for family in pkgutil.iter_modules(ops.__path__)), "custom", "optim"):
        importlib.import_module(f"{__name__}.{module}")
