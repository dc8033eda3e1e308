# megatrain-tests holds every <folder>/*_test.cpp, on the CPU backend. megatrain-tests-cuda holds those that
# include "support/backend.hpp", on the CUDA backend, and cuda/*.cu. Run both from the repository's root.
#
# Tests are short runs of much code, so they are not optimised. They spend their time in the trainers, which are
# compiled once with optimisation: by the command if that is built too, and otherwise by support/trainer.cpp. Those
# objects come first on the linker's line, so that the tests also run their copies of all inline functions.

find_package(doctest 2.4.9 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)

set(MEGATRAIN_TEST_FOLDERS "" CACHE STRING "Build only the tests of these folders or files, such as optim;engine/ranks")
# Tests share headers and template instances, which one unit compiles once. Names must not clash within it.
option(MEGATRAIN_TEST_UNITY "Compile the tests as one translation unit, and not file by file" ON)

# doctest's macros use __COUNTER__, which recent clangs call an extension.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-unknown-warning-option;-Wno-c2y-extensions>")

add_library(megatrain_test_settings INTERFACE)
target_link_libraries(megatrain_test_settings INTERFACE doctest::doctest nlohmann_json::nlohmann_json megatrain::megatrain)
target_include_directories(megatrain_test_settings INTERFACE . ${PROJECT_SOURCE_DIR}/examples/trainer)
target_compile_definitions(megatrain_test_settings INTERFACE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
if(MEGATRAIN_SANITIZE MATCHES thread)
  target_compile_definitions(megatrain_test_settings INTERFACE MEGATRAIN_TEST_TSAN)
endif()
if(MEGATRAIN_COMMAND)
  target_compile_definitions(megatrain_test_settings INTERFACE MEGATRAIN_TEST_COMMAND_TRAINERS)
endif()
# These calls pass through support/file_faults.cpp. Fortified, they would have other names.
foreach(call mmap open pread pwrite fsync fdatasync fallocate posix_fallocate ftruncate renameat2)
  target_link_options(megatrain_test_settings INTERFACE $<HOST_LINK:LINKER:--wrap=${call}>)
endforeach()
target_compile_options(megatrain_test_settings INTERFACE -U_FORTIFY_SOURCE)

# Adds an object library of generated translation units, which include the remaining arguments. `extension` picks the
# compiler. `optimisation` is for host code; kernels for the GPU are always optimised.
function(add_test_objects name extension optimisation)
  add_library(${name} OBJECT)
  target_link_libraries(${name} PUBLIC megatrain_test_settings)
  set(units "")
  foreach(file IN LISTS ARGN)
    string(MAKE_C_IDENTIFIER ${file} unit)
    if(MEGATRAIN_TEST_UNITY)
      set(unit all)
    endif()
    list(APPEND units ${unit})
    string(APPEND text_of_${unit} "#include \"${file}\"\n")
  endforeach()
  list(APPEND units all) # A library needs a source, also where no file is chosen.
  list(REMOVE_DUPLICATES units)
  foreach(unit IN LISTS units)
    file(CONFIGURE OUTPUT ${name}/${unit}.${extension} CONTENT "${text_of_${unit}}")
    target_sources(${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}/${unit}.${extension})
  endforeach()
  if(extension STREQUAL cu)
    target_compile_definitions(${name} PRIVATE MEGATRAIN_TEST_CUDA)
    target_link_libraries(${name} PUBLIC megatrain::cuda $<TARGET_NAME_IF_EXISTS:megatrain::cudnn>
                                         $<TARGET_NAME_IF_EXISTS:megatrain::cutlass>)
  else()
    target_compile_options(${name} PRIVATE ${optimisation})
  endif()
endfunction()

# The remaining arguments are the object libraries of its tests.
function(add_suite name gpu_engine extension)
  list(APPEND ARGN megatrain_test_main)
  if(MEGATRAIN_COMMAND)
    add_program_on_training(${name} ${gpu_engine} "${ARGN}")
  else()
    add_test_objects(${name}-trainers ${extension} -O1 support/trainer.cpp)
    add_executable(${name})
    target_link_libraries(${name} PRIVATE ${name}-trainers ${ARGN})
  endif()
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

add_test_objects(megatrain_test_main cpp -O0 main.cpp support/file_faults.cpp support/slowest_tests.cpp)

file(GLOB host_files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS */*_test.cpp)
file(GLOB device_files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS cuda/*.cu)
foreach(file IN LISTS host_files)
  file(STRINGS ${file} on_both_backends REGEX "^#include \"support/backend.hpp\"")
  if(on_both_backends)
    list(APPEND device_files ${file})
  endif()
endforeach()
if(NOT MEGATRAIN_COMMAND) # That option is for the examples too.
  list(FILTER host_files EXCLUDE REGEX "^examples/")
endif()
if(MEGATRAIN_TEST_FOLDERS)
  list(JOIN MEGATRAIN_TEST_FOLDERS "|" folders)
  list(FILTER host_files INCLUDE REGEX "^(${folders})(/|_test\\.)")
  list(FILTER device_files INCLUDE REGEX "^(${folders})(/|_test\\.)")
endif()

# These tests are of code that the compiler vectorises, so outside a debug build they get full optimisation.
set(vector_tests "^(cpu/host_gemm|optim/offloaded_optimizer)_test")
set(vector_files "")
if(NOT CMAKE_BUILD_TYPE STREQUAL Debug)
  set(vector_files ${host_files})
  list(FILTER vector_files INCLUDE REGEX ${vector_tests})
  list(FILTER host_files EXCLUDE REGEX ${vector_tests})
endif()
add_test_objects(megatrain_vector_tests cpp -O3 ${vector_files})
add_test_objects(megatrain_cpu_tests cpp -O0 ${host_files})
add_suite(megatrain-tests megatrain_no_cuda_engine cpp megatrain_vector_tests megatrain_cpu_tests)

if(MEGATRAIN_CUDA)
  string(REPLACE -O3 -O1 CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
  add_test_objects(megatrain_cuda_tests cu "" ${device_files})
  add_suite(megatrain-tests-cuda megatrain_cuda_engine cu megatrain_cuda_tests)
  set_tests_properties(megatrain-tests-cuda PROPERTIES SKIP_REGULAR_EXPRESSION "Skipped the GPU tests")
endif()
