// Float16 cooperative matrices with float32 sums. A subgroup owns TM×TN of them, as fragments of FM×FN×FK.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

#define FragmentA coopmat<float16_t, gl_ScopeSubgroup, FM, FK, gl_MatrixUseA>
#define FragmentB coopmat<float16_t, gl_ScopeSubgroup, FK, FN, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, FM, FN, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

// Which invocation holds which sum is not specified, so sums leave through shared memory, a strip at a time.
// The kernel defines aim_own(i, row, column) for a row of its subgroup's i-th line of fragments.
const uint STRIP_WIDE = min(TN, 32), STRIP_PITCH = STRIP_WIDE / 4 + 1, STRIP = FM * STRIP_PITCH;
const uint STRIPS = THREADS / SUBGROUP * STRIP, TURNS = (FM * STRIP_WIDE / 4 + SUBGROUP - 1) / SUBGROUP;
#define strip_row(turn) (((turn) * SUBGROUP + gl_SubgroupInvocationID) / (STRIP_WIDE / 4))
#define strip_four (gl_SubgroupInvocationID % (STRIP_WIDE / 4))
const uint AIMED = min(4, TM / FM);  // strips whose epilogue operands are on their way at once
#define DRAIN(memory, sums) \
    UNROLLED(j, TN / STRIP_WIDE) UNROLLED(some, TM / FM / AIMED) { \
        Target targets[AIMED][TURNS]; \
        UNROLLED(i, AIMED) UNROLLED(turn, TURNS) \
            targets[i][turn] = aim_own((some * AIMED + i), strip_row(turn), j * STRIP_WIDE + strip_four * 4); \
        uint strip = gl_SubgroupID * STRIP; \
        UNROLLED(i, AIMED) { \
            UNROLLED(k, STRIP_WIDE / FN) \
                coopMatStore(sums[some * AIMED + i][j * STRIP_WIDE / FN + k], memory, strip + k * FN / 4, STRIP_PITCH, BY_ROWS); \
            subgroupBarrier(); \
            UNROLLED(turn, TURNS) if (FM * STRIP_WIDE / 4 % SUBGROUP == 0 || strip_row(turn) < FM) \
                store(targets[i][turn], uintBitsToFloat(memory[strip + strip_row(turn) * STRIP_PITCH + strip_four])); \
            subgroupBarrier(); \
        } \
    }
