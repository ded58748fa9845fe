"""Another name for pumice.ml.optim, so that `from pumice.optim import Adam` works, as it does for torch.optim."""

import sys

from pumice.ml import optim
from pumice.ml.optim import *  # noqa: F403

sys.modules[__name__] = optim
