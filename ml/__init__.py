"""Matrix, operators, autograd, capture, nn and optim."""

# Matrix and the operators import each other, which works when Matrix comes first.
from pumice.ml import matrix as matrix
