find_package(GTest CONFIG QUIET)
if(NOT TARGET GTest::gmock_main)
  epifuse_fetch(
    googletest "libgtest-dev libgmock-dev" https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
    8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
  set(INSTALL_GTEST OFF)
  add_subdirectory("${googletest_source}" googletest EXCLUDE_FROM_ALL)
endif()

file(GLOB tests CONFIGURE_DEPENDS cpp/*_test.cpp)
foreach(test IN LISTS tests)
  get_filename_component(name "${test}" NAME_WE)
  add_executable(${name} "${test}")
  target_link_libraries(${name} PRIVATE epifuse_cli GTest::gmock_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  if(EPIFUSE_SANITIZE AND first_test)
    target_precompile_headers(${name} REUSE_FROM ${first_test})
  elseif(EPIFUSE_SANITIZE)
    target_precompile_headers(${name} PRIVATE <gmock/gmock.h> ${common_headers})
    set(first_test ${name})
  endif()
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "EPIFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/cache")
endforeach()
# It compares the manual with the table of functions.
target_compile_definitions(trace_test PRIVATE "EPIFUSE_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\"")

find_path(EPIFUSE_CUDA_INCLUDE nvrtc.h PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES include)
if(EXISTS "${EPIFUSE_CUDA_INCLUDE}/cuda.h")
  target_include_directories(cuda_abi_test SYSTEM PRIVATE "${EPIFUSE_CUDA_INCLUDE}")
  target_compile_definitions(cuda_abi_test PRIVATE EPIFUSE_HAVE_TOOLKIT)
endif()

# Fuzz targets need Clang to link. Listing them in every build lets clang-tidy see them.
file(GLOB fuzzers CONFIGURE_DEPENDS fuzz/*.cpp)
if(fuzzers)
  add_library(fuzz_objects OBJECT EXCLUDE_FROM_ALL ${fuzzers})
  target_link_libraries(fuzz_objects PRIVATE epifuse_cli)
endif()

# The twin's tests build it for themselves. It is listed here for clang-tidy too.
add_subdirectory(twin EXCLUDE_FROM_ALL)
