cmake_minimum_required(VERSION 3.24)
project(epifuse_example LANGUAGES CXX)

find_package(epifuse 0.1 REQUIRED)

add_executable(linear linear.cpp)
target_link_libraries(linear PRIVATE epifuse::epifuse)

enable_testing()
add_test(NAME linear COMMAND linear)
