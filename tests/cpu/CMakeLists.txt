preftune_test(cpu preftune::cpu operation_cases hwy::hwy)

# A CPU without 16-bit units, where products widen their factors.
add_test(NAME cpu_avx2 COMMAND cpu_test --gtest_brief=1 --gtest_filter=Matmul.*)
set_tests_properties(cpu_avx2 PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=AVX2)
