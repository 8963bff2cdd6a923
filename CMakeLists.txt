cmake_minimum_required(VERSION 3.24)
project(epifuse VERSION 0.1.0 LANGUAGES CXX)

include(GNUInstallDirs)

string(COMPARE NOTEQUAL "${Python_EXECUTABLE}" "" python_was_named)
option(EPIFUSE_PYTHON "Build the Python package for Python_EXECUTABLE" ${python_was_named})
option(EPIFUSE_TESTS "Build the tests" OFF)
option(EPIFUSE_SANITIZE "Build everything with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(EPIFUSE_FUZZ "Build the libFuzzer targets, with the sanitizers (needs Clang)" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CXX_FLAGS MATCHES "(^| )-O")
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
# GCC 12 raises both of these wrongly, inside std::string and std::optional.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict;-Wno-maybe-uninitialized>")
if(EPIFUSE_SANITIZE OR EPIFUSE_FUZZ)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=address,undefined)
endif()
if(EPIFUSE_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer-no-link)
endif()

include(cmake/dependencies.cmake)

file(GLOB device_headers CONFIGURE_DEPENDS src/kernels/*.cuh)
add_custom_command(
  OUTPUT generated/device_headers.inc
  COMMAND "${CMAKE_COMMAND}" "-DFOLDER=${PROJECT_SOURCE_DIR}/src/kernels" -DOUTPUT=generated/device_headers.inc
          -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${device_headers} cmake/embed.cmake
  VERBATIM)

# What the project's own code compiles with, and users of the library never see.
add_library(epifuse_internal INTERFACE)
target_include_directories(epifuse_internal INTERFACE src "${PROJECT_BINARY_DIR}/generated")
target_compile_definitions(epifuse_internal INTERFACE "EPIFUSE_VERSION=\"${PROJECT_VERSION}\"")
target_link_libraries(epifuse_internal INTERFACE epifuse_fmt epifuse_xxhash epifuse_eigen epifuse_json)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/cli/[^/]*$")
add_library(epifuse STATIC ${sources} ${fmt_sources} generated/device_headers.inc)
add_library(epifuse::epifuse ALIAS epifuse)
target_compile_features(epifuse PUBLIC cxx_std_20)
target_include_directories(epifuse PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                          "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(epifuse PRIVATE $<BUILD_INTERFACE:epifuse_internal> Threads::Threads ${CMAKE_DL_LIBS})

# A library, because the executable and the Python module both run the command line.
file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.cpp)
list(FILTER cli_sources EXCLUDE REGEX "/main\\.cpp$")
add_library(epifuse_cli STATIC ${cli_sources})
target_link_libraries(epifuse_cli PUBLIC epifuse epifuse_internal PRIVATE epifuse_cli11)

add_executable(epifuse_main src/cli/main.cpp)
target_link_libraries(epifuse_main PRIVATE epifuse_cli)
set_target_properties(epifuse_main PROPERTIES OUTPUT_NAME epifuse RUNTIME_OUTPUT_DIRECTORY bin)

# Parsing these is much of a build. ccache would cache no file that uses them precompiled.
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(common_headers <algorithm> <filesystem> <functional> <map> <optional> <set> <span> <variant> <vector> <fmt/format.h>
                     <fmt/ranges.h>)
  target_precompile_headers(epifuse PRIVATE ${common_headers})
  target_precompile_headers(epifuse_cli REUSE_FROM epifuse)
  # Eigen must come before fmt, whose optimisation pragma breaks GCC's intrinsics at -O0.
  set_source_files_properties(${fmt_sources} src/cpu/product.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
  # With <string> precompiled, GCC 12 warns wrongly in these of a copy of 2^63 bytes.
  set_source_files_properties(src/lang/arithmetic.cpp src/lang/expressions.cpp
                              src/runtime/gpu_runner.cpp src/runtime/tuner.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endif()

if(EPIFUSE_PYTHON)
  add_subdirectory(python bindings)
endif()
if(EPIFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(EPIFUSE_FUZZ)
  # Each is built from just the code that it reads input with.
  file(GLOB_RECURSE front_end CONFIGURE_DEPENDS src/lang/*.cpp src/ir/*.cpp)
  add_executable(program_fuzzer tests/fuzz/program_fuzzer.cpp ${front_end})
  add_executable(file_fuzzer tests/fuzz/file_fuzzer.cpp src/cli/npy.cpp src/cli/safetensors.cpp src/cli/stored_tensor.cpp
                 src/ir/types.cpp)
  foreach(fuzzer program_fuzzer file_fuzzer)
    target_sources(${fuzzer} PRIVATE ${fmt_sources})
    target_include_directories(${fuzzer} PRIVATE include)
    target_link_libraries(${fuzzer} PRIVATE epifuse_internal -fsanitize=fuzzer)
  endforeach()
endif()
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()
