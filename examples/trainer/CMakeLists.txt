# The megatrain command, and the extension module of the Python package. The Python code is in python/.

include(${PROJECT_SOURCE_DIR}/cmake/parsers.cmake)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})
add_compile_definitions(MEGATRAIN_COMMAND_VERSION="${PROJECT_VERSION}")

# The command and the module link the same objects, so that the trainers are compiled once. Nothing replaces a function
# of the module, so the compiler may inline as it does for a program.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)

# Most of the compile time goes to the library's headers, so each list below is compiled as one unit.
file(GLOB_RECURSE training_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS training/*.cpp)
# Both front ends are in this list, since a unit for each would cost more than the little code that each leaves unused.
file(GLOB_RECURSE front_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS app/*.cpp binding/*.cpp cli/*.cpp)
file(GLOB module_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS binding/module*.cpp)
list(REMOVE_ITEM front_sources ${module_sources})
# These loop over weights, or compile the model families. They get full optimisation.
file(GLOB weight_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS
     training/model/*.cpp training/saving/*.cpp training/stored/*.cpp training/options/declarations.cpp
     training/engine/calls.cpp training/ranks/call_arguments.cpp)
set(cpu_engine_source training/engine/engine_cpu.cpp)
set(no_cuda_source training/engine/engine_no_cuda.cpp)
set(mpi_source training/team/mpi_calls.cpp)
list(REMOVE_ITEM training_sources ${weight_sources} ${cpu_engine_source} ${no_cuda_source} ${mpi_source})

# Compiles the remaining arguments as one unit. Outside a debug build, `optimisation` replaces the build type's.
function(add_command_unit name optimisation)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(${name} PRIVATE megatrain::megatrain nlohmann_json::nlohmann_json)
  target_compile_options(${name} PRIVATE $<$<NOT:$<CONFIG:Debug>>:${optimisation}>)
endfunction()

add_command_unit(megatrain_cpu_engine -O3 ${cpu_engine_source}) # Its loops are the CPU backend's kernels.
if(MEGATRAIN_QUICK_BUILD)
  add_command_unit(megatrain_weights -Og ${weight_sources} ${training_sources})
else()
  add_command_unit(megatrain_weights -O3 ${weight_sources})
  add_command_unit(megatrain_run -O1 ${training_sources})
endif()
add_command_unit(megatrain_front -O0 ${front_sources}) # It only parses options and reports.
target_link_libraries(megatrain_front PRIVATE CLI11::CLI11)
target_include_directories(megatrain_front SYSTEM PRIVATE ${MEGATRAIN_TOML_INCLUDE_DIR})
add_command_unit(megatrain_no_cuda_engine -O0 ${no_cuda_source})
if(TARGET megatrain::mpi)
  add_command_unit(megatrain_mpi_calls -O1 ${mpi_source})
  target_link_libraries(megatrain_mpi_calls PRIVATE megatrain::mpi)
endif()
if(MEGATRAIN_CUDA)
  add_library(megatrain_cuda_engine OBJECT training/engine/engine_cuda.cu)
  set(cuda_libraries megatrain::cuda $<TARGET_NAME_IF_EXISTS:megatrain::cudnn> $<TARGET_NAME_IF_EXISTS:megatrain::cutlass>
                     $<TARGET_NAME_IF_EXISTS:megatrain::nccl>)
  target_link_libraries(megatrain_cuda_engine PUBLIC ${cuda_libraries} PRIVATE nlohmann_json::nlohmann_json)
endif()

# Links training/, a GPU engine from above, and the object libraries `own_code`. Where several objects have a copy of an
# inline function, the linker takes the first, so the best optimised ones come first.
function(link_training name gpu_engine own_code)
  target_link_libraries(${name} PRIVATE megatrain_cpu_engine megatrain_weights ${gpu_engine}
                                        $<TARGET_NAME_IF_EXISTS:megatrain_run> ${own_code} ${CMAKE_DL_LIBS})
  if(TARGET megatrain_mpi_calls AND NOT SKBUILD) # A wheel loads MPI only when it needs it.
    target_link_libraries(${name} PRIVATE megatrain_mpi_calls)
  endif()
endfunction()

function(add_program_on_training name gpu_engine own_code)
  add_executable(${name})
  link_training(${name} ${gpu_engine} "${own_code}")
endfunction()

if(MEGATRAIN_CUDA)
  set(gpu_engine megatrain_cuda_engine)
else()
  set(gpu_engine megatrain_no_cuda_engine)
endif()
add_custom_target(megatrain_programs) # It builds all that a wheel has.
if(SKBUILD)
  include(wheel.cmake)
else()
  add_program_on_training(megatrain ${gpu_engine} megatrain_front)
  install(TARGETS megatrain COMPONENT programs)
endif()
add_dependencies(megatrain_programs megatrain)
# Loading CUDA's libraries takes longer than most of the tests' runs, so those get the same code without them.
if(MEGATRAIN_CUDA AND MEGATRAIN_TESTS)
  add_program_on_training(megatrain-cpu megatrain_no_cuda_engine megatrain_front)
endif()

if(MEGATRAIN_PYTHON_MODULE AND NOT MEGATRAIN_SANITIZE) # Python cannot load a module that needs a sanitizer.
  include(binding/module.cmake)
endif()
