# A project of someone else's. It takes megatrain from MEGATRAIN_SOURCE if that is set, and else finds it.
cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES CXX)

if(MEGATRAIN_SOURCE)
  add_subdirectory(${MEGATRAIN_SOURCE} megatrain)
  get_directory_property(targets DIRECTORY ${MEGATRAIN_SOURCE} BUILDSYSTEM_TARGETS)
  get_directory_property(folders DIRECTORY ${MEGATRAIN_SOURCE} SUBDIRECTORIES)
  list(REMOVE_ITEM targets megatrain_headers megatrain_cuda megatrain_cudnn)
  if(targets OR folders OR CMAKE_BUILD_TYPE)
    message(FATAL_ERROR "As a subproject, megatrain set more than its libraries: ${targets} ${folders} ${CMAKE_BUILD_TYPE}")
  endif()
else()
  find_package(megatrain 0.1 REQUIRED)
endif()

add_executable(user main.cpp)
target_link_libraries(user PRIVATE megatrain::megatrain)
