# The compiled files of a wheel. They lie in the package's folder:
#
#     lib/libmegatrain.so        all the code and all kernels, which the command and the module share
#     lib/megatrain              the command, which python/megatrain/_command.py starts
#     lib/libmegatrain_mpi.so    the calls of MPI, which only several ranks load
#     lib/nvidia_libraries.txt   the libraries that python/megatrain/_libraries.py takes from NVIDIA's packages
#     _native.so                 the module, from binding/module.cmake
#
# cmake/build_backend.py sets the variables MEGATRAIN_NVIDIA_FROM_PYPI and MEGATRAIN_MPI_FROM_PYPI. What comes from
# PyPI lies in a temporary folder while pip builds, so no installed file may search the folder that it was linked from.
set(library_folder megatrain/lib)

# Makes all symbols of `target` private but for the patterns that follow, so that they meet no copy in another
# module, such as PyTorch's copies of cuDNN's frontend and of nlohmann/json.
function(export_only target)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: ${ARGN}; local: *; };\n")
  target_link_options(${target} PRIVATE $<HOST_LINK:LINKER:--version-script=${script}>)
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${script})
endfunction()

add_library(megatrain_library SHARED)
link_training(megatrain_library ${gpu_engine} megatrain_front)
set_target_properties(megatrain_library PROPERTIES OUTPUT_NAME megatrain)
# These are the mangled names of namespace `command`: its functions, its const members, and its classes' tables.
export_only(megatrain_library main _ZN7command* _ZNK7command* _ZT?N7command*)
if(MEGATRAIN_NVIDIA_FROM_PYPI)
  set_target_properties(megatrain_library PROPERTIES INSTALL_RPATH_USE_LINK_PATH OFF)
  if(MEGATRAIN_OPENBLAS AND MEGATRAIN_OPENBLAS_LIBRARY)
    get_filename_component(openblas_folder ${MEGATRAIN_OPENBLAS_LIBRARY} DIRECTORY)
    set_target_properties(megatrain_library PROPERTIES INSTALL_RPATH ${openblas_folder})
  endif()
  install(FILES ${PROJECT_SOURCE_DIR}/cmake/nvidia_libraries.txt DESTINATION ${library_folder} COMPONENT programs)
endif()

# Even `main` is in the library, but CMake wants a source for each program.
file(CONFIGURE OUTPUT empty.cpp CONTENT "\n")
add_executable(megatrain ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
target_link_libraries(megatrain PRIVATE megatrain_library)
set_target_properties(megatrain PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH OFF)
install(TARGETS megatrain megatrain_library DESTINATION ${library_folder} COMPONENT programs)

if(TARGET megatrain_mpi_calls)
  add_library(megatrain_mpi_library MODULE)
  target_link_libraries(megatrain_mpi_library PRIVATE megatrain_mpi_calls)
  set_target_properties(megatrain_mpi_library PROPERTIES OUTPUT_NAME megatrain_mpi)
  export_only(megatrain_mpi_library megatrain_mpi_calls)
  # PyPI's and conda's Open MPI lie in the environment's lib/, above lib/python3.N/site-packages/megatrain/lib/.
  set_target_properties(megatrain_mpi_library PROPERTIES INSTALL_RPATH $ORIGIN/../../../..)
  if(MEGATRAIN_MPI_FROM_PYPI)
    set_target_properties(megatrain_mpi_library PROPERTIES INSTALL_RPATH_USE_LINK_PATH OFF)
  endif()
  add_dependencies(megatrain_programs megatrain_mpi_library)
  install(TARGETS megatrain_mpi_library DESTINATION ${library_folder} COMPONENT programs)
endif()
