# `cmake --install`, and the archive that `cpack` makes.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_DATADIR}/cmake/megatrain)
# Later releases keep programs working, so any of them meets a request for an earlier one.
write_basic_package_version_file(megatrain-config-version.cmake COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)

install(DIRECTORY include/megatrain TYPE INCLUDE)
install(TARGETS megatrain_headers EXPORT megatrain-targets)
install(EXPORT megatrain-targets NAMESPACE megatrain:: DESTINATION ${package_folder})
install(FILES cmake/megatrain-config.cmake cmake/megatrain-backends.cmake
              include/megatrain/cuda/cudnn_attention.cpp # The package compiles it, for megatrain::cudnn.
              ${PROJECT_BINARY_DIR}/megatrain-config-version.cmake DESTINATION ${package_folder})
install(FILES LICENSE TYPE DOC)

set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
include(CPack)
