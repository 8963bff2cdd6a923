if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.26)
  set(stable_abi OPTIONAL_COMPONENTS Development.SABIModule)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${stable_abi})

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "nanobind is not installed. Run: ${Python_EXECUTABLE} -m pip install nanobind")
endif()

file(GLOB bindings CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(epifuse_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN epifuse ${bindings})
target_link_libraries(epifuse_python PRIVATE epifuse_cli)
# PyTorch carries its own fmt: keep ours, and all else but the module's entry point, out of its sight.
target_link_options(epifuse_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(epifuse_python PROPERTIES OUTPUT_NAME _core)

if(SKBUILD)
  install(TARGETS epifuse_python LIBRARY DESTINATION epifuse)
  return()
endif()

# BUILD/python works as PYTHONPATH: the module, links to the live sources, and the metadata by which PyTorch finds the
# back end.
set(root "${PROJECT_BINARY_DIR}/python")
set_target_properties(epifuse_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${root}/epifuse")
file(MAKE_DIRECTORY "${root}/epifuse")
file(GLOB old_entries "${root}/epifuse/*")
foreach(entry IN LISTS old_entries)
  if(IS_SYMLINK "${entry}")
    file(REMOVE "${entry}")
  endif()
endforeach()
file(GLOB entries CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" epifuse/*)
list(FILTER entries EXCLUDE REGEX "__pycache__")
foreach(entry IN LISTS entries)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/${entry}" "${root}/${entry}" SYMBOLIC)
endforeach()
set(metadata "${root}/epifuse-${PROJECT_VERSION}.dist-info")
file(WRITE "${metadata}/METADATA" "Metadata-Version: 2.1\nName: epifuse\nVersion: ${PROJECT_VERSION}\n")
file(WRITE "${metadata}/entry_points.txt" "[torch_dynamo_backends]\nepifuse = epifuse.torch:backend\n")
