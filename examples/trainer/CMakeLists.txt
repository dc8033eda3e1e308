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

# Most of the compile time goes to the library's headers, so each list below is compiled as one unit.
file(GLOB_RECURSE training_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS training/*.cpp)
file(GLOB_RECURSE cli_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS cli/*.cpp)
# These loop over weights, or compile the model families. They get the build type's own optimisation.
file(GLOB weight_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS
     training/model/*.cpp training/saving/*.cpp training/stored/*.cpp training/options/declarations.cpp
     training/engine/calls.cpp training/ranks/call_arguments.cpp)
# These compile CLI11 and toml++, which run once. Each is a unit of its own.
set(parser_sources cli/options/command_line.cpp cli/options/config_file.cpp)
set(cpu_engine_source training/engine/engine_cpu.cpp)
list(REMOVE_ITEM training_sources ${weight_sources} ${cpu_engine_source} training/engine/engine_no_cuda.cpp)
list(REMOVE_ITEM cli_sources ${parser_sources})

add_library(megatrain_training_weights OBJECT ${weight_sources})
target_link_libraries(megatrain_training_weights PUBLIC megatrain::megatrain nlohmann_json::nlohmann_json)
set_target_properties(megatrain_training_weights PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# The library under the command. A program that links it adds engine_cuda.cu or engine_no_cuda.cpp.
add_library(megatrain_training STATIC ${training_sources} ${cpu_engine_source}
                                      $<TARGET_OBJECTS:megatrain_training_weights>)
target_include_directories(megatrain_training INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(megatrain_training PUBLIC megatrain::megatrain nlohmann_json::nlohmann_json
                                         PRIVATE ${CMAKE_DL_LIBS} $<TARGET_NAME_IF_EXISTS:megatrain::mpi>)
set_source_files_properties(${training_sources} PROPERTIES UNITY_GROUP training)

add_library(megatrain_cli OBJECT ${cli_sources} ${parser_sources})
target_link_libraries(megatrain_cli PUBLIC megatrain_training PRIVATE CLI11::CLI11)
target_include_directories(megatrain_cli SYSTEM PRIVATE ${MEGATRAIN_TOML_INCLUDE_DIR})
set_source_files_properties(${cli_sources} PROPERTIES UNITY_GROUP cli)
set_source_files_properties(${parser_sources} PROPERTIES COMPILE_OPTIONS -O0)
set_target_properties(megatrain_training megatrain_cli PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)

# The CPU engine's loops are its kernels, so it gets full optimisation. All else checks and reports, and gets less.
if(NOT CMAKE_BUILD_TYPE STREQUAL Debug)
  target_compile_options(megatrain_training PRIVATE -O1)
  target_compile_options(megatrain_cli PRIVATE -O1)
  set_source_files_properties(${cpu_engine_source} PROPERTIES COMPILE_OPTIONS -O3)
endif()

function(add_command name gpu_source)
  add_executable(${name} ${gpu_source})
  target_link_libraries(${name} PRIVATE megatrain_cli ${ARGN})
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
