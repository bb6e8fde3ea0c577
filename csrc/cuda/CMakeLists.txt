# kasam_ops._cuda: machine code for Ampere, Ada and Hopper, and PTX for later cards.
find_package(CUDAToolkit REQUIRED)
if(CUDAToolkit_VERSION VERSION_LESS 12.0)
  message(WARNING "kasam's CUDA kernels need CUDA 12 or later, not ${CUDAToolkit_VERSION}")
  return()
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)

add_extension(_cuda module.cpp kernels.cu)
target_compile_options(_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--threads=2 -Xptxas=--warn-on-spills>)
# The runtime is linked in and hidden, so that it cannot clash with the one that torch loads.
target_link_libraries(_cuda PRIVATE CUDA::cudart_static)
target_link_options(_cuda PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
