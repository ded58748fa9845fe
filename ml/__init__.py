"""Matrix, operators, autograd, capture, nn and optim."""

import importlib
import pkgutil

# Matrix and the operators import each other, which works when Matrix comes first.
from pumice.ml import matrix as matrix
from pumice.ml import ops

# A trace may name any contract, and importing a module is what registers its contracts.
for _family in pkgutil.iter_modules(ops.__path__):
    importlib.import_module(f"{ops.__name__}.{_family.name}")
