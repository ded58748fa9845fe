"""Functions that several front ends need, written with the operators of ml/ops. None has a contract of its own."""
