# The megatrain command. Its Python programs are in python/.

find_package(CLI11 2.1 QUIET)
find_package(nlohmann_json 3 QUIET)
find_path(MEGATRAIN_TOML_INCLUDE_DIR toml++/toml.h DOC "The include folder of toml++ 3")
foreach(found CLI11_DIR nlohmann_json_DIR MEGATRAIN_TOML_INCLUDE_DIR)
  if(NOT ${found})
    message(FATAL_ERROR "The command needs the headers of CLI11 2.1, nlohmann/json 3 and toml++ 3 (${found} was not "
                        "found). Install them, or name their prefix in CMAKE_PREFIX_PATH:\n"
                        "  sudo apt install libcli11-dev nlohmann-json3-dev libtomlplusplus-dev\n"
                        "  conda install -c conda-forge cli11 nlohmann_json tomlplusplus\n")
  endif()
endforeach()
include_directories(${CMAKE_CURRENT_SOURCE_DIR})
add_compile_definitions(MEGATRAIN_COMMAND_VERSION="${PROJECT_VERSION}")

# These move weights to and from files. They compile together, with the build type's optimisation.
set(file_sources cli/verbs/export.cpp training/saving/exports.cpp training/model/model_changes.cpp training/model/model_identity.cpp
                 training/model/model_origin.cpp training/model/model_source.cpp training/model/model_tuning.cpp training/model/newest_weights.cpp
                 training/model/opened_model.cpp training/stored/provenance.cpp training/stored/stored_run.cpp training/model/tokenizer_folder.cpp
                 training/model/untrained_markers.cpp training/ranks/orders.cpp cli/folder/ownership.cpp training/saving/checkpoint_store.cpp)
# These compile CLI11 and toml++, which run once.
set(parser_sources cli/options/command_line.cpp cli/options/config_file.cpp)
# All others check and print. They share the library's headers, so they too compile fastest together.
file(GLOB_RECURSE plain_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS
     cli/*.cpp training/*.cpp)
list(REMOVE_ITEM plain_sources ${file_sources} ${parser_sources} training/engine/engine_cpu.cpp
     training/engine/engine_no_cuda.cpp)

add_library(megatrain_command_files OBJECT ${file_sources})
target_link_libraries(megatrain_command_files PUBLIC megatrain::megatrain nlohmann_json::nlohmann_json)
set_target_properties(megatrain_command_files PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_library(megatrain_command OBJECT ${plain_sources} ${parser_sources} training/engine/engine_cpu.cpp)
target_link_libraries(megatrain_command PUBLIC megatrain::megatrain nlohmann_json::nlohmann_json PRIVATE CLI11::CLI11
                                               ${CMAKE_DL_LIBS} $<TARGET_NAME_IF_EXISTS:megatrain::mpi>)
target_include_directories(megatrain_command SYSTEM PRIVATE ${MEGATRAIN_TOML_INCLUDE_DIR})
set_target_properties(megatrain_command PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${plain_sources} PROPERTIES UNITY_GROUP plain)
set_source_files_properties(${parser_sources} PROPERTIES COMPILE_OPTIONS -O0)

# The engine's loops run kernels, so it gets full optimisation; all else gets less.
if(NOT CMAKE_BUILD_TYPE STREQUAL Debug)
  target_compile_options(megatrain_command PRIVATE -O1)
  set_source_files_properties(training/engine/engine_cpu.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()

function(add_command name gpu_source)
  add_executable(${name} ${gpu_source})
  target_link_libraries(${name} PRIVATE megatrain_command megatrain_command_files ${ARGN})
endfunction()

if(MEGATRAIN_CUDA)
  add_command(megatrain training/engine/engine_cuda.cu megatrain::cuda $<TARGET_NAME_IF_EXISTS:megatrain::cudnn>
              $<TARGET_NAME_IF_EXISTS:megatrain::nccl>)
else()
  add_command(megatrain training/engine/engine_no_cuda.cpp)
endif()
# Loading CUDA's libraries takes longer than most of the tests' runs, so those get the same code without them.
if(MEGATRAIN_CUDA AND MEGATRAIN_TESTS)
  add_command(megatrain-cpu training/engine/engine_no_cuda.cpp)
endif()

install(TARGETS megatrain COMPONENT programs)
