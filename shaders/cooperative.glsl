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

// Which invocation holds which sum is not specified, so sums leave through shared memory, FM rows at a time.
const uint STRIP_PITCH = TN / 4 + 1, STRIP = FM * STRIP_PITCH, STRIPS = THREADS / SUBGROUP * STRIP;
#define DRAIN(memory, sums, i, row, column, values, statement) \
    UNROLLED(i, TM / FM) { \
        uint strip = gl_SubgroupID * STRIP; \
        UNROLLED(j, TN / FN) coopMatStore(sums[i][j], memory, strip + j * FN / 4, STRIP_PITCH, BY_ROWS); \
        subgroupBarrier(); \
        UNROLLED(turn, (FM * TN / 4 + SUBGROUP - 1) / SUBGROUP) { \
            uint at = turn * SUBGROUP + gl_SubgroupInvocationID, row = at / (TN / 4), column = at % (TN / 4) * 4; \
            if (FM * TN / 4 % SUBGROUP == 0 || row < FM) { \
                vec4 values = uintBitsToFloat(memory[strip + row * STRIP_PITCH + column / 4]); \
                statement; \
            } \
        } \
        subgroupBarrier(); \
    }
