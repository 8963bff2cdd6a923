# The host twin: one library that stands in for both the CUDA driver and NVRTC. twin.py builds it on first use.
cmake_minimum_required(VERSION 3.24)
project(epifuse_twin LANGUAGES CXX)

# Kernels are compiled with the hooks of GCC's sanitizers.
find_program(TWIN_COMPILER g++ REQUIRED)

add_library(epifuse_twin SHARED driver.cpp fibre.cpp machine.cpp memory.cpp mma.cpp module.cpp nvrtc.cpp race.cpp
                                sync.cpp tma.cpp)
# The main build includes this file only so that clang-tidy sees the sources.
if(NOT PROJECT_IS_TOP_LEVEL)
  set_target_properties(epifuse_twin PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
target_compile_features(epifuse_twin PRIVATE cxx_std_20)
# Traces of faults follow frame pointers.
target_compile_options(epifuse_twin PRIVATE -O2 -fno-omit-frame-pointer -fno-semantic-interposition -fcf-protection=none
                                            -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
target_link_options(epifuse_twin PRIVATE -Wl,-Bsymbolic)
target_compile_definitions(epifuse_twin PRIVATE TWIN_COMPILER="${TWIN_COMPILER}" TWIN_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(epifuse_twin PRIVATE ../../include ../../src)
target_link_libraries(epifuse_twin PRIVATE ${CMAKE_DL_LIBS})
