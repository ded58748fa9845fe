def any_not_finite(x):
    return ~x.isfinite().all()
