# Each dependency is found, or else fetched at a pinned release. All are compiled in, so that nothing built here needs a
# shared library beyond the C and C++ ones. The CUDA driver and NVRTC are opened at run time, and not needed to build.

find_package(Threads REQUIRED)

# Unpacks the archive at `url` and sets NAME_source to its top folder.
function(epifuse_fetch name package url sha256)
  set(folder "${PROJECT_BINARY_DIR}/dependencies/${name}-${sha256}")
  if(NOT EXISTS "${folder}")
    message(STATUS "${name} is not installed: fetching ${url}")
    file(DOWNLOAD "${url}" "${folder}.archive" STATUS status INACTIVITY_TIMEOUT 30 TLS_VERIFY ON)
    file(SHA256 "${folder}.archive" found)
    if(NOT found STREQUAL sha256)
      list(GET status 1 reason)
      if(status MATCHES "^0;")
        set(reason "its checksum is wrong")
      endif()
      message(FATAL_ERROR "${name} is not installed, and fetching ${url} failed: ${reason}.\n"
                          "Install it; on Debian or Ubuntu: apt-get install ${package}")
    endif()
    file(ARCHIVE_EXTRACT INPUT "${folder}.archive" DESTINATION "${folder}.partial")
    file(GLOB top "${folder}.partial/*")
    file(RENAME "${top}" "${folder}")
  endif()
  set(${name}_source "${folder}" PARENT_SCOPE)
endfunction()

# Makes the target epifuse_NAME, which gives the headers, and sets NAME_include to their folder.
function(epifuse_headers name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;PACKAGE;URL;SHA256" "")
  find_path(EPIFUSE_${name}_INCLUDE_DIR "${arg_HEADER}" PATH_SUFFIXES eigen3)
  set(folder "${EPIFUSE_${name}_INCLUDE_DIR}")
  if(NOT folder)
    epifuse_fetch(${name} "${arg_PACKAGE}" "${arg_URL}" "${arg_SHA256}")
    set(folder "${${name}_source}")
    if(NOT EXISTS "${folder}/${arg_HEADER}")
      string(APPEND folder /include)
    endif()
  endif()
  add_library(epifuse_${name} INTERFACE)
  target_include_directories(epifuse_${name} SYSTEM INTERFACE "${folder}")
  set(${name}_include "${folder}" PARENT_SCOPE)
endfunction()

epifuse_headers(
  cli11 HEADER CLI/CLI.hpp PACKAGE libcli11-dev
  URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
  SHA256 f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
epifuse_headers(
  eigen HEADER Eigen/Core PACKAGE libeigen3-dev
  URL https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz
  SHA256 8586084f71f9bde545ee7fa6d00288b264a2b7ac3607b974e54d13e7162c1c72)
epifuse_headers(
  fmt HEADER fmt/format.h PACKAGE libfmt-dev
  URL https://github.com/fmtlib/fmt/archive/refs/tags/10.2.1.tar.gz
  SHA256 1250e4cc58bf06ee631567523f48848dc4596133e163f02615c97f78bab6c811)
epifuse_headers(
  json HEADER nlohmann/json.hpp PACKAGE nlohmann-json3-dev
  URL https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
  SHA256 d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)
epifuse_headers(
  xxhash HEADER xxhash.h PACKAGE libxxhash-dev
  URL https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.2.tar.gz
  SHA256 baee0c6afd4f03165de7a4e67988d16f0f2b257b51d0e3cb91909302a26a79c4)

target_compile_definitions(epifuse_xxhash INTERFACE XXH_INLINE_ALL=)

# Distributions ship no static fmt, and its header-only mode adds seconds to every file. So fmt.cpp compiles it once,
# for the versions whose templates it knows.
file(STRINGS "${fmt_include}/fmt/core.h" fmt_version REGEX "^#define FMT_VERSION (9|10)[0-9][0-9][0-9][0-9]$")
if(fmt_version)
  set(fmt_sources "${CMAKE_CURRENT_LIST_DIR}/fmt.cpp")
else()
  set(fmt_sources "")
  target_compile_definitions(epifuse_fmt INTERFACE FMT_HEADER_ONLY)
endif()
