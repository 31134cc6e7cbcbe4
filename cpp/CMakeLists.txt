# Builds the Python extension, which setup.py asks for, and the core's unit tests, which
# scripts/check-cpp asks for.
cmake_minimum_required(VERSION 3.21)
project(shoal_core CXX)

option(BUILD_TESTING "Build core_tests, and treat warnings as errors")
set(SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as address,undefined")
set(PYTHON_HEADERS "" CACHE STRING "The folders of Python's headers; builds _core.so if set")
set(PYBIND11_HEADERS "" CACHE PATH "What pybind11.get_include() returns")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Most of a file's time goes into the headers that all include, so files are compiled in groups.
# Within a group, names in anonymous namespaces must differ.
option(CMAKE_UNITY_BUILD "Compile files in groups" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# Not kept in CMake's cache, so that a build folder outlives ccache's removal.
find_program(ccache ccache NO_CACHE)
if(ccache)
  # With relative paths, one cache serves every checkout, and pip's temporary copies.
  cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH checkout)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${checkout} CCACHE_NOHASHDIR=1 ${ccache})
endif()

find_package(Threads REQUIRED)
link_libraries(Threads::Threads)
include_directories(.)
# Fused multiply-add would make results depend on the processor.
add_compile_options(-ffp-contract=off -fno-math-errno)
# GCC then collects its own garbage less often, and the code is the same.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=1048576>)
if(BUILD_TESTING)
  add_compile_options(-Wall -Wextra -Werror)
endif()
if(SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${SANITIZE})
endif()

file(GLOB sources CONFIGURE_DEPENDS */*.cc)
list(FILTER sources EXCLUDE REGEX "/(bindings|tests)/[^/]*$")
add_library(core OBJECT ${sources})
# This file alone takes longer than the rest together.
set_source_files_properties(kernels/kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(PYTHON_HEADERS)
  # pip installs pybind11 in a new folder for each build. A copy that keeps its path and its dates
  # leaves the bindings up to date.
  file(GLOB_RECURSE headers RELATIVE ${PYBIND11_HEADERS} ${PYBIND11_HEADERS}/pybind11/*.h)
  foreach(header IN LISTS headers)
    cmake_path(GET header PARENT_PATH folder)
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/${folder})
    file(COPY_FILE ${PYBIND11_HEADERS}/${header} ${PROJECT_BINARY_DIR}/include/${header}
         ONLY_IF_DIFFERENT)
  endforeach()

  file(GLOB bindings CONFIGURE_DEPENDS bindings/*.cc)
  add_library(_core MODULE ${bindings})
  target_include_directories(_core SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/include ${PYTHON_HEADERS})
  target_link_libraries(_core PRIVATE core)
  set_target_properties(_core PROPERTIES PREFIX "" UNITY_BUILD_MODE GROUP)
  # Two groups of about the same cost, which halves the wait after a change to one file.
  set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP services)
  set_source_files_properties(
    bindings/express.cc bindings/module.cc bindings/python_queue.cc bindings/rounds.cc
    bindings/shortcut.cc bindings/tensor_view.cc PROPERTIES UNITY_GROUP queue)
endif()

if(BUILD_TESTING)
  find_package(doctest REQUIRED)
  file(GLOB tests CONFIGURE_DEPENDS tests/*.cc)
  add_executable(core_tests ${tests})
  target_link_libraries(core_tests PRIVATE core doctest::doctest)
  set_source_files_properties(tests/main.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
