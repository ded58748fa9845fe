"""Seeded random views and programs, which run on NumPy arrays and on Matrices alike."""

import numpy as np

import pumice as pm


def random_shape(random, size):
    """Some shape with that many elements."""
    shape = []
    for _ in range(random.integers(0, 4)):
        shape.append(int(random.choice([n for n in range(1, max(size, 1) + 1) if size % n == 0])))
        size //= shape[-1]
    return tuple(int(n) for n in random.permutation([*shape, size]))


def random_view(random, shape, expand=True):
    """A function that permutes, expands or indexes something of that shape."""
    kind = random.integers(5)
    if kind == 0:
        axes = tuple(int(axis) for axis in random.permutation(len(shape)))
        return lambda x: x.permute(axes) if isinstance(x, pm.Matrix) else x.transpose(axes)
    if kind == 1 and expand:
        wider = (2, *(3 if n == 1 else n for n in shape))
        return lambda x: x.expand(wider) if isinstance(x, pm.Matrix) else np.broadcast_to(x, wider)
    key = []
    for n in shape:
        ends = [int(random.integers(-n - 1, n + 2)) if random.random() < 0.25 else None for _ in range(2)]
        whole = n and random.random() < 0.15
        key.append(int(random.integers(-n, n)) if whole else slice(*ends, int(random.choice([1, 1, 1, -1, 2, -2, 3]))))
        key += [None] * (random.random() < 0.1)
    return lambda x: x[(*key, ...)]


_SAME_SHAPE = (lambda x: x, lambda x: x, lambda x: x.T, lambda x: x[::-1], lambda x: x[:, ::-1])
_PARTS = (np.s_[:], np.s_[:], np.s_[:2], np.s_[2:], np.s_[1:3], np.s_[::2])


def random_program(seed, length):
    """A function of a list of 4×4 values that computes more, views them, writes in place, and returns a few.

    It keeps to small whole numbers, so that every right way to run it gives the same bits.
    """

    def program(values):
        random, values = np.random.default_rng(seed), list(values)

        def one(options):
            return options[random.integers(len(options))]

        def pick():
            return one(_SAME_SHAPE)(one(values[-3:] if random.random() < 0.6 else values))

        for _ in range(length):
            kind, a, b = random.integers(9), pick(), pick()
            if kind < 2:
                part = random.integers(len(_PARTS))
                source = b[one(_PARTS[:2] if part < 2 else _PARTS[2:])]
                a[_PARTS[part]] = source if kind else source * 2 % 5
            elif kind == 2:
                a -= b
            elif kind == 3:
                values.append(a)
            elif kind == 4:
                values.append((a @ b + pick()) % 7)
            elif kind == 5:
                values.append((a - b.sum(0)) % 7)
            else:
                values.append((a + b, a * b % 5, -a)[kind - 6])
        return [values[-1], pick(), pick()[1:]]

    return program
