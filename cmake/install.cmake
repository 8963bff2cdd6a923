# `cmake --install` gives the command, and the library as find_package(epifuse) and epifuse::epifuse.
include(CMakePackageConfigHelpers)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/epifuse")
install(TARGETS epifuse EXPORT epifuse-targets)
install(TARGETS epifuse_main)
install(DIRECTORY include/epifuse TYPE INCLUDE)
install(EXPORT epifuse-targets NAMESPACE epifuse:: DESTINATION "${package_folder}")
write_basic_package_version_file(epifuse-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/epifuse-config.cmake "${PROJECT_BINARY_DIR}/epifuse-config-version.cmake"
        DESTINATION "${package_folder}")
