// Float16 cooperative matrices of a subgroup, FM×FN×FK, with float32 sums. Include it before any declaration.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

#define FragmentA coopmat<float16_t, gl_ScopeSubgroup, FM, FK, gl_MatrixUseA>
#define FragmentB coopmat<float16_t, gl_ScopeSubgroup, FK, FN, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, FM, FN, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor
