def sort(x, axis=-1, descending=False):
    return x.sort(dim=axis, descending=descending, stable=True)
