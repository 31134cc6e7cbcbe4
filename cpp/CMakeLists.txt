# Builds the core's unit tests. The extension itself is built by setup.py.
cmake_minimum_required(VERSION 3.20)
project(shoal_core CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as address,undefined")

find_package(doctest REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS */*.cc)
list(FILTER sources EXCLUDE REGEX "/bindings/[^/]*$")
add_executable(core_tests ${sources})
target_include_directories(core_tests PRIVATE .)
target_compile_options(core_tests PRIVATE -O1 -g1 -ffp-contract=off -Wall -Wextra -Werror)
target_link_libraries(core_tests PRIVATE doctest::doctest Threads::Threads)
if(SANITIZE)
  target_compile_options(core_tests PRIVATE -fsanitize=${SANITIZE} -fno-sanitize-recover=all)
  target_link_options(core_tests PRIVATE -fsanitize=${SANITIZE})
endif()
