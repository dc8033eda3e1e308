# The megatrain command, and megatrain-prepare beside it.

find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)

# These files parse, check and print. They share the library's headers, so they compile fastest together.
set(plain_sources
    checked_run.cpp
    config_file.cpp
    data_preparation.cpp
    defaults.cpp
    disk_room.cpp
    eval.cpp
    export_lock.cpp
    file_lock.cpp
    job.cpp
    main.cpp
    metrics_file.cpp
    plan.cpp
    progress.cpp
    records.cpp
    reports.cpp
    run_folder.cpp
    run_notes.cpp
    sample.cpp
    signals.cpp
    summary.cpp
    text.cpp
    train.cpp)

# These move weights to and from files. They too compile together, but with the build type's optimisation.
add_library(megatrain_command_files OBJECT export.cpp model_source.cpp run_checkpoints.cpp)
target_link_libraries(megatrain_command_files PUBLIC megatrain::megatrain nlohmann_json::nlohmann_json)
set_target_properties(megatrain_command_files PROPERTIES UNITY_BUILD ON)

add_library(megatrain_command OBJECT ${plain_sources} options.cpp engine_cpu.cpp)
target_link_libraries(megatrain_command PUBLIC megatrain::megatrain nlohmann_json::nlohmann_json PRIVATE CLI11::CLI11)
set_target_properties(megatrain_command PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${plain_sources} PROPERTIES UNITY_GROUP plain)
set_source_files_properties(options.cpp PROPERTIES COMPILE_OPTIONS -O0
                                                   COMPILE_DEFINITIONS MEGATRAIN_COMMAND_VERSION="${PROJECT_VERSION}")

# The engine's loops run kernels, so it gets full optimisation; all else gets less.
if(NOT CMAKE_BUILD_TYPE STREQUAL Debug)
  target_compile_options(megatrain_command PRIVATE -O1)
  set_source_files_properties(engine_cpu.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()

function(add_command name gpu_source)
  add_executable(${name} ${gpu_source})
  target_link_libraries(${name} PRIVATE megatrain_command megatrain_command_files ${ARGN})
endfunction()

if(MEGATRAIN_CUDA)
  add_command(megatrain engine_cuda.cu megatrain::cuda $<TARGET_NAME_IF_EXISTS:megatrain::cudnn>)
else()
  add_command(megatrain engine_no_cuda.cpp)
endif()
# Loading CUDA's libraries takes longer than most of the tests' runs, so those get the same code without them.
if(MEGATRAIN_CUDA AND MEGATRAIN_TESTS)
  add_command(megatrain-cpu engine_no_cuda.cpp)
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
