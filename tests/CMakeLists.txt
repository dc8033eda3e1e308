# megatrain-tests holds every <folder>/*_test.cpp, on the CPU backend. megatrain-tests-cuda holds those that
# include "support/backend.hpp", on the CUDA backend, and cuda/*.cu. Run both from the repository's root.

find_package(doctest 2.4.9 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)

set(MEGATRAIN_TEST_FOLDERS "" CACHE STRING "Build only the tests of these folders, such as engine;optim")
set(MEGATRAIN_TEST_CPU_FILES "" CACHE STRING "A regular expression for the files of megatrain-tests; empty takes all")
# Tests share headers and template instances, which a batch compiles once. Names must not clash within one.
set(MEGATRAIN_TEST_BATCHES core+cpu+cuda+memory+pipeline+ops+layers+optim+engine+models+io+fuzz
    CACHE STRING "Folders whose tests are compiled as one translation unit; all others file by file")

# doctest's macros use __COUNTER__, which recent clangs call an extension.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-unknown-warning-option;-Wno-c2y-extensions>")

add_library(megatrain_test_main OBJECT main.cpp support/file_faults.cpp)
target_compile_options(megatrain_test_main PRIVATE -O0)
target_include_directories(megatrain_test_main PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(megatrain_test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
if(MEGATRAIN_SANITIZE MATCHES thread)
  target_compile_definitions(megatrain_test_main PUBLIC MEGATRAIN_TEST_TSAN)
endif()
target_link_libraries(megatrain_test_main PUBLIC doctest::doctest nlohmann_json::nlohmann_json megatrain::megatrain)
# These calls pass through support/file_faults.cpp. Fortified, they would have other names.
foreach(call mmap open pread pwrite fsync fdatasync fallocate posix_fallocate ftruncate renameat2)
  target_link_options(megatrain_test_main INTERFACE $<HOST_LINK:LINKER:--wrap=${call}>)
endforeach()
target_compile_options(megatrain_test_main PUBLIC -U_FORTIFY_SOURCE)

# Adds a generated translation unit that includes the remaining arguments.
function(add_unit target name)
  list(TRANSFORM ARGN REPLACE "(.+)" "#include \"\\1\"\n")
  list(JOIN ARGN "" includes)
  file(CONFIGURE OUTPUT ${name} CONTENT "${includes}")
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name})
  # Tests are short runs of much code, so they are optimised lightly; but not those of the vector code.
  if(NOT CMAKE_BUILD_TYPE STREQUAL Debug AND name MATCHES "cpp$" AND NOT name MATCHES "^(cpu|optim)")
    set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/${name} PROPERTIES COMPILE_OPTIONS -O1)
  endif()
endfunction()

# The remaining arguments are test files, relative to this folder. Each joins the first batch that names its folder.
function(add_suite target extension batches)
  add_executable(${target})
  target_link_libraries(${target} PRIVATE megatrain_test_main megatrain::megatrain)
  add_test(NAME ${target} COMMAND ${target} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set(files ${ARGN})
  if(MEGATRAIN_TEST_FOLDERS)
    list(JOIN MEGATRAIN_TEST_FOLDERS "|" folders)
    list(FILTER files INCLUDE REGEX "^(${folders})/")
  endif()
  foreach(batch IN LISTS batches)
    string(REPLACE "+" "|" folders ${batch})
    set(batched ${files})
    list(FILTER batched INCLUDE REGEX "^(${folders})/")
    list(FILTER files EXCLUDE REGEX "^(${folders})/")
    if(batched)
      string(REPLACE "+" "_" name ${batch}.${extension})
      add_unit(${target} ${name} ${batched})
    endif()
  endforeach()
  foreach(file IN LISTS files)
    cmake_path(REPLACE_EXTENSION file ${extension} OUTPUT_VARIABLE name)
    add_unit(${target} ${name} ${file})
  endforeach()
endfunction()

file(GLOB host_files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS */*_test.cpp)
set(host_batches ${MEGATRAIN_TEST_BATCHES})
if(NOT CMAKE_BUILD_TYPE STREQUAL Debug)
  list(PREPEND host_batches cpu optim) # The vector code, which has an optimisation level of its own.
endif()
set(cpu_files ${host_files})
if(MEGATRAIN_TEST_CPU_FILES)
  list(FILTER cpu_files INCLUDE REGEX "${MEGATRAIN_TEST_CPU_FILES}")
endif()
add_suite(megatrain-tests cpp "${host_batches}" ${cpu_files})

if(MEGATRAIN_CUDA)
  file(GLOB device_files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS cuda/*.cu)
  foreach(file IN LISTS host_files)
    file(STRINGS ${file} on_both_backends REGEX "^#include \"support/backend.hpp\"")
    if(on_both_backends)
      list(APPEND device_files ${file})
    endif()
  endforeach()
  add_suite(megatrain-tests-cuda cu "${MEGATRAIN_TEST_BATCHES}" ${device_files})
  target_compile_definitions(megatrain-tests-cuda PRIVATE MEGATRAIN_TEST_CUDA)
  # -O is the host code's level. Kernels are always optimised.
  string(REPLACE -O3 -O1 CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
  target_link_libraries(megatrain-tests-cuda PRIVATE megatrain::cuda $<TARGET_NAME_IF_EXISTS:megatrain::cudnn>)
  set_tests_properties(megatrain-tests-cuda PROPERTIES SKIP_REGULAR_EXPRESSION "Skipped the GPU tests")
endif()
