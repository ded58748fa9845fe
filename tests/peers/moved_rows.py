import torch


def _where_named(x, table, rows):
    return rows * ((table >= 0) & (table < len(x)))[..., None]


def move_rows(x, table):
    return _where_named(x, table, x[table % len(x)])


def moved_layer_norm(x, table, weight, bias):
    return _where_named(x, table, torch.nn.functional.layer_norm(x[table % len(x)], weight.shape, weight, bias))
