# The megatrain command, and megatrain-prepare beside it.

find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

# These files parse, check and print. They share the library's headers, so they compile fastest together.
set(plain_sources
    verbs/checked_run.cpp
    options/config_file.cpp
    job/data_preparation.cpp
    options/defaults.cpp
    run/disk_room.cpp
    verbs/eval.cpp
    run/export_lock.cpp
    run/file_lock.cpp
    job/job.cpp
    main.cpp
    run/metrics_file.cpp
    verbs/plan.cpp
    reports/progress.cpp
    reports/records.cpp
    reports/reports.cpp
    run/run_folder.cpp
    run/run_notes.cpp
    verbs/sample.cpp
    run/signals.cpp
    reports/summary.cpp
    reports/text.cpp
    verbs/train.cpp)

# These move weights to and from files. They too compile together, but with the build type's optimisation.
add_library(megatrain_command_files OBJECT verbs/export.cpp job/model_source.cpp run/run_checkpoints.cpp)
target_link_libraries(megatrain_command_files PUBLIC megatrain::megatrain nlohmann_json::nlohmann_json)
set_target_properties(megatrain_command_files PROPERTIES UNITY_BUILD ON)

add_library(megatrain_command OBJECT ${plain_sources} options/options.cpp engine/engine_cpu.cpp)
target_link_libraries(megatrain_command PUBLIC megatrain::megatrain nlohmann_json::nlohmann_json PRIVATE CLI11::CLI11)
set_target_properties(megatrain_command PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${plain_sources} PROPERTIES UNITY_GROUP plain)
set_source_files_properties(options/options.cpp PROPERTIES COMPILE_OPTIONS -O0
                                                   COMPILE_DEFINITIONS MEGATRAIN_COMMAND_VERSION="${PROJECT_VERSION}")

# The engine's loops run kernels, so it gets full optimisation; all else gets less.
if(NOT CMAKE_BUILD_TYPE STREQUAL Debug)
  target_compile_options(megatrain_command PRIVATE -O1)
  set_source_files_properties(engine/engine_cpu.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()

function(add_command name gpu_source)
  add_executable(${name} ${gpu_source})
  target_link_libraries(${name} PRIVATE megatrain_command megatrain_command_files ${ARGN})
endfunction()

if(MEGATRAIN_CUDA)
  add_command(megatrain engine/engine_cuda.cu megatrain::cuda $<TARGET_NAME_IF_EXISTS:megatrain::cudnn>)
else()
  add_command(megatrain engine/engine_no_cuda.cpp)
endif()
# Loading CUDA's libraries takes longer than most of the tests' runs, so those get the same code without them.
if(MEGATRAIN_CUDA AND MEGATRAIN_TESTS)
  add_command(megatrain-cpu engine/engine_no_cuda.cpp)
endif()

# The script looks for its package beside itself, and in ../share/megatrain.
file(GLOB package RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/prepare CONFIGURE_DEPENDS prepare/megatrain_prepare/*.py)
foreach(file megatrain-prepare ${package})
  configure_file(prepare/${file} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${file} COPYONLY)
endforeach()

install(TARGETS megatrain)
install(PROGRAMS prepare/megatrain-prepare TYPE BIN)
install(DIRECTORY prepare/megatrain_prepare DESTINATION ${CMAKE_INSTALL_BINDIR}/../share/megatrain
        FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)
