# What can be chosen when configuring. docs/contributing.md has the table.

find_program(
  MEGATRAIN_NVCC nvcc
  HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_PATH
  PATHS /usr/local/cuda
  PATH_SUFFIXES bin)
mark_as_advanced(MEGATRAIN_NVCC)
if(MEGATRAIN_NVCC OR CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
  set(megatrain_has_nvcc ON)
else()
  set(megatrain_has_nvcc OFF)
endif()

option(MEGATRAIN_CUDA "Provide the CUDA backend" ${megatrain_has_nvcc})
option(MEGATRAIN_CUDNN "Provide fused attention, where cuDNN and its frontend are found" ON)
option(MEGATRAIN_CUTLASS "Provide grouped matrix multiplications for experts, where CUTLASS is found" ON)
option(MEGATRAIN_OPENBLAS "Multiply with OpenBLAS on the CPU, where it is found" ON)
# Finding MPI runs its compiler and fills the cache, so a parent project has to ask.
option(MEGATRAIN_RANKS "Provide several ranks, where MPI and NCCL are found" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL)
  option(MEGATRAIN_COMMAND "Build the megatrain command and the examples" ON)
  option(MEGATRAIN_PYTHON_MODULE "Build the module for Python, where nanobind and Python's headers are found" ON)
  option(MEGATRAIN_BENCH "Build the benchmarks, which need CUDA" ON)
  option(MEGATRAIN_TESTS "Build the tests" ON)
  option(MEGATRAIN_QUICK_BUILD "Compile the command sooner, at the cost of slower loading and saving" OFF)
  option(MEGATRAIN_WERROR "Treat the host compiler's warnings as errors" ON)
  set(MEGATRAIN_SANITIZE "" CACHE STRING "Sanitizers for host code: thread, or address,undefined")
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Debug, Release, RelWithDebInfo or MinSizeRel" FORCE)
  endif()
endif()

if(MEGATRAIN_CUDA AND PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX} AND MEGATRAIN_NVCC)
    set(CMAKE_CUDA_COMPILER ${MEGATRAIN_NVCC})
  endif()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)
    set(nvcc ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc)
    list(GET nvcc 0 nvcc)
    megatrain_find_architectures(architectures ${nvcc})
    set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "The GPUs to compile for")
  endif()
  enable_language(CUDA)
endif()
