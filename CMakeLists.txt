cmake_minimum_required(VERSION 3.24)
project(epifuse VERSION 0.1.0 LANGUAGES CXX)

option(EPIFUSE_TESTS "Build the tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(Eigen3 REQUIRED)
find_package(nlohmann_json REQUIRED)

file(GLOB device_headers CONFIGURE_DEPENDS src/kernels/*.cuh)
add_custom_command(
  OUTPUT generated/device_headers.inc
  COMMAND "${CMAKE_COMMAND}" "-DFOLDER=${PROJECT_SOURCE_DIR}/src/kernels" -DOUTPUT=generated/device_headers.inc
          -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${device_headers} cmake/embed.cmake
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/cli/")
add_library(epifuse STATIC ${sources} generated/device_headers.inc)
target_include_directories(epifuse PUBLIC include src PRIVATE "${PROJECT_BINARY_DIR}/generated")
target_link_libraries(epifuse PUBLIC fmt::fmt Threads::Threads ${CMAKE_DL_LIBS}
                      PRIVATE Eigen3::Eigen nlohmann_json::nlohmann_json)

if(EPIFUSE_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  file(GLOB tests CONFIGURE_DEPENDS tests/cpp/*_test.cpp)
  foreach(test IN LISTS tests)
    get_filename_component(name "${test}" NAME_WE)
    add_executable(${name} "${test}")
    target_link_libraries(${name} PRIVATE epifuse GTest::gmock_main)
    add_test(NAME ${name} COMMAND ${name})
  endforeach()
endif()
