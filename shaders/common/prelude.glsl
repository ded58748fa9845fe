// What every kernel starts with: its place in the grid, fast division, and typed access to its tensors.
//
//     layout(local_size_x = THREADS) in;
//     layout(push_constant) uniform Push { HEADER; Divisor width; } p;
//     INPUT(x)
//     OUTPUT(y)
//     void main() { if (group_index() < p.groups) y_store(0, x_load(0)); }
//
// For a tensor x the engine defines x_BINDING, x_DTYPE, x_REACH and x_PAGES. Index 0 is the element of the view
// with the lowest address. Values have the type VALUE(x): double for float64, float for the other floats, uvec2
// (low word, high word) for int64 and uint32, ivec2 for uint64, and int for the rest.
//
//     x_load(i),  y_store(i, v)    element i
//     x_load4(i), y_store4(i, v)   elements 4i to 4i + 3, as VALUE4(x); float dtypes, in a view aligned to 4 elements
//     x_bits(i),  y_put_bits(i, v) bytes 16i to 16i + 15, as uvec4; float dtypes (x_bits also int32), in a view aligned to 16 bytes
#extension GL_EXT_control_flow_attributes : require
#if defined(FLOAT16) || defined(STORAGE16)
#extension GL_EXT_shader_16bit_storage : require
#endif
#ifdef STORAGE8
#extension GL_EXT_shader_8bit_storage : require
#endif
#include "portability.glsl"

#define HEADER uint groups, shifts[3]
#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); i++)
#if defined(ROLLED) && ROLLED  // for a driver that compiles a long unrolled loop too slowly
#define MAYBE_UNROLLED(i, count) [[dont_unroll]] for (uint i = 0; i < (count); i++)
#else
#define MAYBE_UNROLLED(i, count) UNROLLED(i, count)
#endif
#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)

// Work is a line of workgroups. The engine folds a long line into rows, so the last few may be past p.groups.
uint grid_index() {
    return (gl_WorkGroupID.z * gl_NumWorkGroups.y + gl_WorkGroupID.y) * gl_NumWorkGroups.x + gl_WorkGroupID.x;
}
#ifdef IN_PARTS  // the line is spread over several submits, and the bridge says where this part starts
#define group_index() (grid_index() + p.shifts[2])
#else
#define group_index() grid_index()
#endif
#define thread_index() (group_index() * gl_WorkGroupSize.x + gl_LocalInvocationID.x)

// A divisor, with the multiplier that replaces the division, which the engine fills in. Dividends must be below 2^31.
struct Divisor { uint value, magic; };

uint divide(uint n, Divisor d) {
    uint high, low;
    umulExtended(n, d.magic, high, low);
    return (high + n) >> (findMSB(d.value - 1) + 1);
}

// Returns n % d and leaves n / d in n, which takes the fastest-moving coordinate off an index.
uint peel(inout uint n, Divisor d) {
    uint before = n;
    n = divide(n, d);
    return before - n * d.value;
}

uint ceil_divide(uint n, uint d) { return (n + d - 1) / d; }

// A binding starts on a multiple of 256 bytes, and a byte of p.shifts says how much further its view starts.
#ifdef SHIFTED
#define OWN_SHIFT(binding) (binding < 12 ? p.shifts[binding / 4 % 3] >> binding % 4 * 8 & 255u : 0u)
#else
#define OWN_SHIFT(binding) 0u
#endif
#define SHIFT(t) OWN_SHIFT(t##_BINDING)

// A view that one binding cannot reach is bound as an array of pages. Unrolling makes each page's number a
// constant, which needs no descriptor-indexing feature.
#define ARRAY_DIRECT(t)
#define ARRAY_PAGED(t) [t##_PAGES]
#define FIND_DIRECT(t, i, bytes)
#define FIND_PAGED(t, i, bytes) UNROLLED(page, t##_PAGES) if (i / (PAGE_BYTES / bytes) == page)
#define AT_DIRECT(memory, i, bytes) memory.at[i]
#define AT_PAGED(memory, i, bytes) memory[page].at[i % (PAGE_BYTES / bytes)]
#define FIND(t, i, bytes) JOIN(FIND_, t##_REACH)(t, i, bytes)
#define AT(t, function, i, bytes) JOIN(AT_, t##_REACH)(function##_memory, i, bytes)
#define MEMORY(t, function, access, Stored) \
    layout(binding = t##_BINDING) access buffer function##_block { Stored at[]; } function##_memory JOIN(ARRAY_, t##_REACH)(t);

#define LOADER(t, function, Value, Stored, bytes) \
    MEMORY(t, function, readonly, Stored) \
    Value function(uint i) { \
        Value v = Value(0); \
        i += SHIFT(t) / bytes; \
        FIND(t, i, bytes) v = Value(AT(t, function, i, bytes)); \
        return v; \
    }
// Where the compiler has narrowed a float32 result to float16, a finite value that does not fit sets an error record.
#ifdef overflow_BINDING
layout(binding = overflow_BINDING) writeonly buffer Overflow { uint overflow_flag; };
void watch_half(vec4 v) {
    if (any(lessThan(floatBitsToUint(abs(v)) - 0x477ff000u, uvec4(0x7f800000u - 0x477ff000u)))) overflow_flag = 1;
}
#define WATCH_HALF(v) watch_half(vec4(v));
#else
#define WATCH_HALF(v)
#endif
#define WATCH_NOTHING(v)

#define STORER(t, function, Value, Stored, bytes) WATCHED_STORER(t, function, Value, Stored, bytes, WATCH_NOTHING)
#define WATCHED_STORER(t, function, Value, Stored, bytes, WATCH) \
    MEMORY(t, function, writeonly, Stored) \
    void function(uint i, Value v) { \
        WATCH(v) \
        i += SHIFT(t) / bytes; \
        FIND(t, i, bytes) AT(t, function, i, bytes) = Stored(v); \
    }

#define INPUT_float(t, Value, Value4, Stored, Stored4, bytes) \
    LOADER(t, t##_load, Value, Stored, bytes) LOADER(t, t##_load4, Value4, Stored4, (4 * bytes)) LOADER(t, t##_bits, uvec4, uvec4, 16)
#define OUTPUT_float(t, Value, Value4, Stored, Stored4, bytes) \
    STORER(t, t##_store, Value, Stored, bytes) STORER(t, t##_store4, Value4, Stored4, (4 * bytes)) STORER(t, t##_put_bits, uvec4, uvec4, 16)
#define INPUT_float16(t) INPUT_float(t, float, vec4, float16_t, f16vec4, 2)
#define INPUT_float32(t) INPUT_float(t, float, vec4, float, vec4, 4)
#define INPUT_float64(t) INPUT_float(t, double, dvec4, double, dvec4, 8)
#define INPUT_int32(t) LOADER(t, t##_load, int, int, 4) LOADER(t, t##_bits, uvec4, uvec4, 16)
#define INPUT_int64(t) LOADER(t, t##_load, uvec2, uvec2, 8)
#define OUTPUT_float16(t) \
    WATCHED_STORER(t, t##_store, float, float16_t, 2, WATCH_HALF) WATCHED_STORER(t, t##_store4, vec4, f16vec4, 8, WATCH_HALF) \
    STORER(t, t##_put_bits, uvec4, uvec4, 16)
#define OUTPUT_float32(t) OUTPUT_float(t, float, vec4, float, vec4, 4)
#define OUTPUT_float64(t) OUTPUT_float(t, double, dvec4, double, dvec4, 8)
#define OUTPUT_int32(t) STORER(t, t##_store, int, int, 4)
#define OUTPUT_int64(t) STORER(t, t##_store, uvec2, uvec2, 8)

#define INPUT_uint32(t) LOADER(t, t##_word, uint, uint, 4) uvec2 t##_load(uint i) { return uvec2(t##_word(i), 0); }
#define OUTPUT_uint32(t) STORER(t, t##_store, uvec2, uint, 4)
#define INPUT_uint64(t) LOADER(t, t##_load, ivec2, ivec2, 8)
#define OUTPUT_uint64(t) STORER(t, t##_store, ivec2, ivec2, 8)
#include "formats.glsl"

// A record of engine/runtime/device_errors.py. The first invocation to call t_note sets the flag and keeps its details.
// The others only read the flag, since an atomic operation on host memory is slow.
#define ERROR_RECORD(t) \
    MEMORY(t, t##_note, coherent, uint) \
    void t##_note(uvec3 details) { \
        uint flag = SHIFT(t) / 4; \
        FIND(t, flag, 4) if (AT(t, t##_note, flag, 4) == 0 && atomicExchange(AT(t, t##_note, flag, 4), 1u) == 0) \
            UNROLLED(word, 3) AT(t, t##_note, (flag + 1 + word), 4) = details[word]; \
    }

// An int32 tensor in which t_raise keeps the largest of what any invocation gives it.
#define MAXIMUM(t) \
    MEMORY(t, t##_raise, coherent, int) \
    void t##_raise(uint i, int v) { \
        i += SHIFT(t) / 4; \
        FIND(t, i, 4) atomicMax(AT(t, t##_raise, i, 4), v); \
    }

#define VALUE_float16 float
#define VALUE_float32 float
#define VALUE_float64 double
#define VALUE_int32 int
#define VALUE_int64 uvec2
#define VALUE_uint32 uvec2
#define VALUE_uint64 ivec2
#define VALUE4_float16 vec4
#define VALUE4_float32 vec4
#define VALUE4_float64 dvec4

#define INPUT(t) JOIN(INPUT_, t##_DTYPE)(t)
#define OUTPUT(t) JOIN(OUTPUT_, t##_DTYPE)(t)
#define VALUE(t) JOIN(VALUE_, t##_DTYPE)
#define VALUE4(t) JOIN(VALUE4_, t##_DTYPE)

// The type that sums are kept in: double if any tensor is float64.
#ifdef FLOAT64
#define real double
#define real4 dvec4
#else
#define real float
#define real4 vec4
#endif
#define INFINITY uintBitsToFloat(0x7f800000u)
#define NAN uintBitsToFloat(0x7fc00000u)
bool is_not_finite(float a) { return (floatBitsToUint(a) & 0x7f800000u) == 0x7f800000u; }

// Where bindings are few, several tensors share one, named `bundle`, whose first words say where each starts. See
// engine/lowering/binding_packing.py.
#ifdef bundle_DTYPE
#undef SHIFT
#define SHIFT(t) 0u
INPUT(bundle)
#undef SHIFT
#define SHIFT(t) (t##_BINDING == bundle_BINDING ? uint(bundle_load(t##_PLACE)) : OWN_SHIFT(t##_BINDING))
#endif
