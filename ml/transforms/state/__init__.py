"""Makes a captured function follow the Python state that it reads and writes.

While the function is recorded, `events` reports each instruction of the user's code. The `follower` hands it to one of
its `frames`, which works out the objects that it takes, and notes in a `journal` the `places` that it reads and writes.
`checks` then writes the function that tells before each launch whether those places still hold what was read.
"""
