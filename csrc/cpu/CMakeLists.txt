add_extension(_cpu module.cpp runtime.cpp)

# One build of the kernels for each instruction set. They are linked slowest first, so that where
# two builds share an inline function of the standard library, the copy that is kept runs on both.
function(add_kernels name vector_bytes)
  foreach(type float double)
    set(target kernels_${name}_${type})
    add_library(${target} OBJECT kernels.cpp)
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    target_compile_definitions(
      ${target} PRIVATE KASAM_ISA=${name} KASAM_VECTOR_BYTES=${vector_bytes} KASAM_REAL=${type})
    target_compile_options(
      ${target} PRIVATE $<$<CONFIG:Release>:-O2>
                        -falign-loops=64 -ftree-vectorize -ffp-contract=fast -fno-math-errno -fno-trapping-math
                        -Wno-psabi ${ARGN})
    target_sources(_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
  endforeach()
endfunction()

add_kernels(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_cpu PRIVATE KASAM_X86)
  add_kernels(avx2 32 -mavx2 -mfma -mf16c)
  if(DEFINED ENV{KASAM_EMULATE_AVX512})
    # For tests on processors without AVX-512: its lane counts and tiles, in AVX2 instructions.
    target_compile_definitions(_cpu PRIVATE KASAM_EMULATE_AVX512)
    add_kernels(avx512 64 -mavx2 -mfma -mf16c)
  else()
    add_kernels(avx512 64 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma -mf16c)
  endif()
endif()
