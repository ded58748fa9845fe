import operator

sub, div, pow = operator.sub, operator.truediv, operator.pow


def multiply_add(a, b, c):
    return a * b + c
