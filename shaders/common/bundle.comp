#version 460
// Copies tensors into and out of a shared binding, a word at a time, for engine/lowering/binding_packing.py. With no
// source, it writes the header that says where each tensor starts.
#include "prelude.glsl"
layout(local_size_x = THREADS) in;
layout(push_constant) uniform Push {
    HEADER;
    uint count;
#ifndef source_DTYPE
    uint places[12];
#endif
} p;
OUTPUT(target)
#ifdef source_DTYPE
INPUT(source)
#endif
#ifdef before_DTYPE
INPUT(before)
INPUT(present)
#endif

void main() {
    uint i = thread_index();
    if (i >= p.count) return;
#if defined(before_DTYPE)
    // Only the bits that the kernel changed go back: the bytes between a view's elements may be another output's.
    target_store(i, present_load(i) ^ before_load(i) ^ source_load(i));
#elif defined(source_DTYPE)
    target_store(i, source_load(i));
#else
    UNROLLED(k, 12) if (k == i) target_store(i, int(p.places[k]));
#endif
}
