# Like the tests in tests/cuda, this loads the module that PREFTUNE_CUDA_MODULE names, so it also tests a real GPU.
preftune_test(attention_kernels loaded_module operation_cases cuda_headers)

# sm_75 has kernels of its own, and sm_86 the least shared memory for the others.
foreach(variant "75;reversed" "86;shuffled")
  list(GET variant 0 sm)
  list(GET variant 1 order)
  add_test(NAME attention_kernels_sm_${sm} COMMAND attention_kernels_test --gtest_brief=1 --gtest_filter=*EveryTileShape*)
  set_tests_properties(attention_kernels_sm_${sm} PROPERTIES
    ENVIRONMENT "PREFTUNE_EMULATOR_SM=${sm};PREFTUNE_EMULATOR_ORDER=${order}")
endforeach()
