"""Matrix, operators, autograd, capture, nn and optim."""

import importlib
import sys

from pumice.ml import ops
from pumice.ml.core import matrix
from pumice.ml.ops import methods

methods.bind()
sys.modules[f"{__name__}.matrix"] = matrix  # the module that the pickles of release 0.1 name


def load_contracts() -> None:
    """Importing a module is what registers its contracts. A program imports only those that it uses."""
    import pkgutil

    for module in (*(f"ops.{family.name}" for family in pkgutil.iter_modules(ops.__path__)), "custom", "optim"):
        importlib.import_module(f"{__name__}.{module}")
