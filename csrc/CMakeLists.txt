# Builds kasam_ops._cpu and, with nvcc, kasam_ops._cuda. Neither links to torch.
cmake_minimum_required(VERSION 3.22)
project(kasam LANGUAGES CXX)

set(KASAM_CUDA auto CACHE STRING "Build the CUDA kernels: ON, OFF, or auto for when nvcc works")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
if(NOT CMAKE_LIBRARY_OUTPUT_DIRECTORY)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/../kasam_ops)
endif()

foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 17)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
include_directories(${PROJECT_SOURCE_DIR})

# A module on Python's stable ABI. CMake has its own way only from 3.26.
function(add_extension name)
  Python_add_library(${name} MODULE ${ARGN})
  target_compile_definitions(${name} PRIVATE Py_LIMITED_API=0x030b0000)
  set_target_properties(${name} PROPERTIES SUFFIX .abi3.so)
endfunction()

add_subdirectory(cpu)

if(KASAM_CUDA STREQUAL "auto")
  include(CheckLanguage)
  check_language(CUDA)
  set(KASAM_CUDA ${CMAKE_CUDA_COMPILER})
endif()
if(KASAM_CUDA)
  add_subdirectory(cuda)
endif()
