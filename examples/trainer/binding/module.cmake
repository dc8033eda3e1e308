# The extension module megatrain._native, where Python's headers and nanobind are found. The folder above includes this.

find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_Development.Module_FOUND)
  message(STATUS "megatrain: there will be no module for Python. It needs the headers of Python 3.10 or later; on "
                 "Debian and Ubuntu: sudo apt install python3-dev")
  return()
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_of_python
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET HINTS ${nanobind_of_python})
if(NOT nanobind_FOUND OR nanobind_VERSION VERSION_LESS 3.1)
  message(STATUS "megatrain: there will be no module for Python. It needs nanobind 3.1 or later: "
                 "${Python_EXECUTABLE} -m pip install nanobind")
  return()
endif()

# From Python 3.12 on, a wheel uses the stable ABI, and so serves all later versions too.
if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
endif()
nanobind_add_module(megatrain_python ${abi} NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE PROTECT_STACK)
get_target_property(nanobind_library megatrain_python LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")

# A step makes a handful of calls through nanobind, so neither it nor the module's own source is worth optimising.
set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(${nanobind_library} PRIVATE -O0 -w)
add_library(megatrain_module OBJECT ${module_sources})
set_target_properties(megatrain_module PROPERTIES CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(megatrain_module PRIVATE megatrain::megatrain ${nanobind_library})
target_compile_options(megatrain_module PRIVATE -O0)

if(SKBUILD) # The module shares one library with the command: see ../wheel.cmake.
  target_link_libraries(megatrain_python PRIVATE megatrain_module megatrain_library)
  set_target_properties(megatrain_python PROPERTIES INSTALL_RPATH $ORIGIN/lib INSTALL_RPATH_USE_LINK_PATH OFF)
else()
  link_training(megatrain_python ${gpu_engine} "megatrain_front;megatrain_module")
endif()
target_link_options(megatrain_python PRIVATE $<HOST_LINK:LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map>)
set_target_properties(
  megatrain_python PROPERTIES OUTPUT_NAME _native LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map
                              LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/share/megatrain/megatrain)
add_dependencies(megatrain_programs megatrain_python)

# It goes into the package's folder: see python/CMakeLists.txt.
if(SKBUILD)
  set(package_folder megatrain)
else()
  set(package_folder ${CMAKE_INSTALL_BINDIR}/../share/megatrain/megatrain)
endif()
install(TARGETS megatrain_python LIBRARY DESTINATION ${package_folder} COMPONENT programs OPTIONAL)
