"""Another name for pumice.ml.nn, so that `from pumice.nn import Module` works, as it does for torch.nn."""

import sys

from pumice.ml import nn
from pumice.ml.nn import *  # noqa: F403

sys.modules[__name__] = nn
