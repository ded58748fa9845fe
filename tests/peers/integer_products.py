def integer_matmul(a, b, a_zero, b_zero):
    return ((a.long() - a_zero.long()) @ (b.long() - b_zero.long())).int()
