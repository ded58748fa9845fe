"""The passes that every graph goes through, whichever front end built it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from pumice.engine.ir.graph import Graph, map_regions
from pumice.engine.passes.fusion import fuse
from pumice.engine.passes.hoist import hoist_constants
from pumice.engine.passes.partition import partition
from pumice.engine.passes.simplify import simplify
from pumice.ml.transforms.attention_operands import simplify_attention
from pumice.ml.transforms.caches import grow_in_place
from pumice.ml.transforms.concats import place_concats
from pumice.ml.transforms.copies import merge_copies
from pumice.ml.transforms.decoding import fuse_vector_products
from pumice.ml.transforms.image_patterns import match_image_patterns
from pumice.ml.transforms.moved_rows import move_rows
from pumice.ml.transforms.patterns import match_patterns
from pumice.ml.transforms.precision import choose_precision
from pumice.ml.transforms.reshapes import sink_reshapes
from pumice.ml.transforms.rotary import match_rotary, pair_rotaries
from pumice.ml.transforms.siblings import merge_gates, merge_siblings

PASSES = (
    simplify,
    match_patterns,
    match_rotary,
    choose_precision,
    match_image_patterns,
    merge_copies,
    simplify,
    simplify_attention,
    move_rows,
    hoist_constants,
    merge_gates,
    merge_siblings,
    pair_rotaries,
    sink_reshapes,
    grow_in_place,
    fuse_vector_products,
    fuse,
    place_concats,
)

log = logging.getLogger("pumice.compiler")


def optimize(graph: Graph, passes: Sequence[Callable[[Graph], Graph]] = PASSES) -> Graph:
    """Partition the graph, and run the passes on each region. At level DEBUG, the graph is logged after each."""
    graph = partition(graph)
    log.debug("after partition:\n%s", graph)
    for one in passes:
        graph = map_regions(graph, one)
        log.debug("after %s:\n%s", one.__name__, graph)
    return graph
