// The part of gemm_fetch.glsl that knows matmul_problem.glsl's operands. Past the end of one, a Chunk holds zeros.
Chunk chunk_of(Run run) {
    real values[V];
    UNROLLED(i, V) values[i] = run.fours[i / 4][i % 4];
    return chunk_of(values);
}

// `at` is a line and a position in it, and `size` is how many there are of each.
#define CHUNK_READER(t) \
    Chunk t##_chunk(uvec2 at, uvec2 size) { \
        bool exists = all(lessThan(at, size)); \
        if (t##_CHUNKED != 0 && t##_RAGGED == 0) return exists ? LOAD_CHUNK(t, t##_at(at.x, at.y)) : Chunk(0); \
        uint count = exists ? size.y - at.y : 0; \
        if (t##_CHUNKED != 0 && count >= V) return LOAD_CHUNK(t, t##_at(at.x, at.y)); \
        return chunk_of(t##_run(at.x, at.y, count)); \
    }
CHUNK_READER(a)

#ifdef BITS
Chunk b_chunk(uvec2 at, uvec2 size) {
    bool exists = all(lessThan(at, size));
    at = mix(uvec2(0), at, bvec2(exists));
    Run run = b_run(at.x, at.y, V);
    real scale = mix(real(0), b_scale(at.x, at.y), exists);
    UNROLLED(i, V / 4) run.fours[i] *= scale;
    return chunk_of(run);
}
#else
CHUNK_READER(b)
#endif

#define by_lines(along_depth, side, k) ((along_depth) != 0 ? uvec2(side, k) : uvec2(k, side))

void prepare(Tile tile) {}

void fetch(Tile tile, uint k) {
    uvec2 a = by_lines(A_ALONG_DEPTH, tile.row, k), a_size = by_lines(A_ALONG_DEPTH, p.rows, p.depth);
    uvec2 b = by_lines(B_ALONG_DEPTH, tile.column, k), b_size = by_lines(B_ALONG_DEPTH, p.columns, p.depth);
    EACH_A(load) a_next[load] = a_chunk(a + uvec2(a_line(load), a_place * V), a_size);
    EACH_B(load) b_next[load] = b_chunk(b + uvec2(b_line(load), b_place * V), b_size);
}
