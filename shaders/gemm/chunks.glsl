// A Chunk is V neighbouring values on their way to shared memory: 8 of float16 as they are stored, or 4 as `real`.
#if V == 8
#define Chunk uvec4
#define LOAD_CHUNK(t, at) t##_bits((at) / 8)
uvec4 chunk_of(real v[8]) {
    return uvec4(packHalf2x16(vec2(v[0], v[1])), packHalf2x16(vec2(v[2], v[3])), packHalf2x16(vec2(v[4], v[5])), packHalf2x16(vec2(v[6], v[7])));
}
#else
#define Chunk real4
#define LOAD_CHUNK(t, at) real4(t##_load4((at) / 4))
real4 chunk_of(real v[4]) { return real4(v[0], v[1], v[2], v[3]); }
#endif
