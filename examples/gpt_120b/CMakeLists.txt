# gpt-120b runs on the GPU. gpt-120b-cpu is the same program on the CPU backend, for --small.

add_executable(gpt-120b-cpu main.cpp)
target_link_libraries(gpt-120b-cpu PRIVATE megatrain::megatrain)
if(NOT CMAKE_BUILD_TYPE STREQUAL Debug)
  target_compile_options(gpt-120b-cpu PRIVATE -O1)
endif()

if(MEGATRAIN_CUDA)
  add_executable(gpt-120b main.cu)
  target_link_libraries(gpt-120b PRIVATE megatrain::megatrain megatrain::cuda $<TARGET_NAME_IF_EXISTS:megatrain::cudnn>)
endif()
