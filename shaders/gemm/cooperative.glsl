// Float16 cooperative matrices with float32 sums. A subgroup owns TM×TN of them, as fragments of FM×FN×FK.
#include "fragments.glsl"
#extension GL_KHR_shader_subgroup_basic : require

// Which invocation holds which sum is not specified, so sums leave through shared memory, a strip at a time.
// The kernel defines aim_own(i, row, column) for a row of its subgroup's i-th line of fragments.
#if defined(y_DTYPE) && defined(Y_EIGHTS) && Y_EIGHTS
const uint FOURS = 2;  // that an invocation stores at once
#define store_run(targets, sums) if (targets[0].exists) finish_eight(targets[0].operands, targets[1].operands, sums[0], sums[1]);
#else
const uint FOURS = 1;
#define store_run(targets, sums) store(targets[0], sums[0]);
#endif
const uint STRIP_WIDE = min(TN, 32), STRIP_PITCH = STRIP_WIDE / 4 + 1, STRIP = FM * STRIP_PITCH, STRIP_RUNS = STRIP_WIDE / 4 / FOURS;
const uint STRIPS = THREADS / SUBGROUP * STRIP, TURNS = (FM * STRIP_RUNS + SUBGROUP - 1) / SUBGROUP;
#define strip_row(turn) (((turn) * SUBGROUP + gl_SubgroupInvocationID) / STRIP_RUNS)
#define strip_four(four) (gl_SubgroupInvocationID % STRIP_RUNS * FOURS + four)
const uint AIMED = min(2, TM / FM);  // strips whose epilogue operands are on their way at once
const uint BATCHES_DOWN = TM / FM / AIMED, BATCHES = BATCHES_DOWN * TN / STRIP_WIDE;
// Unrolled, the code of all batches would be fetched more slowly than it runs.
#define DRAIN(memory, sums) \
    [[dont_unroll]] for (uint batch = 0; batch < BATCHES; batch++) { \
        Target targets[AIMED][TURNS][FOURS]; \
        UNROLLED(i, AIMED) UNROLLED(turn, TURNS) UNROLLED(four, FOURS) targets[i][turn][four] = \
            aim_own((batch % BATCHES_DOWN * AIMED + i), strip_row(turn), batch / BATCHES_DOWN * STRIP_WIDE + strip_four(four) * 4); \
        uint strip = gl_SubgroupID * STRIP; \
        UNROLLED(i, AIMED) { \
            UNROLLED(one, BATCHES) if (one == batch) UNROLLED(k, STRIP_WIDE / FN) \
                coopMatStore(sums[one % BATCHES_DOWN * AIMED + i][one / BATCHES_DOWN * STRIP_WIDE / FN + k], memory, strip + k * FN / 4, STRIP_PITCH, BY_ROWS); \
            subgroupBarrier(); \
            UNROLLED(turn, TURNS) if (FM * STRIP_RUNS % SUBGROUP == 0 || strip_row(turn) < FM) { \
                vec4 run[FOURS]; \
                UNROLLED(four, FOURS) run[four] = uintBitsToFloat(memory[strip + strip_row(turn) * STRIP_PITCH + strip_four(four)]); \
                store_run(targets[i][turn], run) \
            } \
            subgroupBarrier(); \
        } \
    }
