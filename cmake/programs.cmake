# Settings for the project's own programs: every target that is added after this file.

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# `__FILE__` is relative to the repository's root, so a binary works in any copy of the tree.
set(host_options -Wall -Wextra -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
if(MEGATRAIN_WERROR)
  list(APPEND host_options -Werror)
endif()
if(MEGATRAIN_SANITIZE)
  string(REPLACE "," ";" sanitizers ${MEGATRAIN_SANITIZE})
  list(TRANSFORM sanitizers PREPEND -fsanitize=)
  list(APPEND host_options ${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${host_options};-Wpedantic>")

# nvcc's own warnings are always errors: a host call in a kernel is a mere warning, and an empty kernel.
list(JOIN host_options "," joined)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xcompiler=${joined}>")
