cmake_minimum_required(VERSION 3.24)
project(lazuli LANGUAGES C CXX)

option(LAZULI_TESTS "Build the C++ tests" OFF)
option(LAZULI_UNITY "Compile each folder of the compiler as one file: faster from nothing" ON)
option(LAZULI_QUICK "Compile the files that use PyTorch one by one, unoptimized: faster after an edit" OFF)
set(LAZULI_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize")

include(cmake/language.cmake)

if(LAZULI_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -DNDEBUG")
  add_compile_options(-fsanitize=${LAZULI_SANITIZE} -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${LAZULI_SANITIZE})
endif()

find_program(CCACHE ccache)
if(CCACHE)
  # Without these settings ccache refuses every file that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${CMAKE_SOURCE_DIR}
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
endif()

include(cmake/llvm.cmake)
include(cmake/torch.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)

function(sources variable)
  list(TRANSFORM ARGN PREPEND csrc/)
  list(TRANSFORM ARGN APPEND /*.cpp)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${ARGN})
  set(${variable} ${files} PARENT_SCOPE)
endfunction()

# A folder's files then share the parsing of their headers, and the templates made from them.
function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(file IN LISTS ARGN)
    string(REGEX REPLACE ".*/([^/]+)/[^/]+$" "\\1" folder ${file})
    set_source_files_properties(${file} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

add_custom_target(layers ${CMAKE_COMMAND} -DROOT=${CMAKE_SOURCE_DIR}/csrc -P
                         ${CMAKE_SOURCE_DIR}/cmake/layers.cmake COMMENT "Checking includes")

set(runtime_home lazuli_runtime)
include(cmake/runtime.cmake)
add_dependencies(lazuli_rt layers)

# The compiler adds LLVM, and PyTorch's threads.
sources(compiler_sources base observe ir passes loops plan executor cpu packager stablehlo xla)
list(REMOVE_ITEM compiler_sources ${runtime_sources})
add_library(lazuli_compiler STATIC ${compiler_sources})
target_link_libraries(lazuli_compiler PUBLIC lazuli_rt lazuli_llvm OpenMP::OpenMP_CXX)
if(LAZULI_UNITY)
  compile_by_folder(lazuli_compiler ${compiler_sources})
endif()

sources(extension_sources trace lower runtime device fx cpython python)
Python_add_library(_C MODULE WITH_SOABI ${extension_sources})
target_link_libraries(_C PRIVATE lazuli_compiler lazuli_torch)
if(LAZULI_QUICK)
  target_compile_options(_C PRIVATE -O0)
else()
  compile_by_folder(_C ${extension_sources})
endif()
# Parsing these takes longer than compiling most of the files that include them.
target_precompile_headers(_C PRIVATE <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h>
                          <torch/library.h>)
file(GLOB interpreter_sources csrc/cpython/*.cpp)
set_source_files_properties(${interpreter_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                                              SKIP_PRECOMPILE_HEADERS ON)
# Its loops are written for the vectorizer.
set_source_files_properties(csrc/trace/draws.cpp PROPERTIES COMPILE_OPTIONS -O3
                            SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
# PyTorch is imported first, so its libraries are loaded already and need no search path.
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
# The build id keys the disk cache. LLVM stays hidden, since other packages bring their own.
target_link_options(_C PRIVATE LINKER:--build-id LINKER:--exclude-libs,ALL LINKER:--gc-sections)
install(TARGETS _C DESTINATION _lazuli)
file(CONFIGURE OUTPUT _build.py
     CONTENT "TORCH_VERSION = \"${torch_version}\"\nVERSION = \"${VERSION}\"\n")
install(FILES ${CMAKE_BINARY_DIR}/_build.py DESTINATION _lazuli)

if(LAZULI_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(lazuli_tests ${test_sources} csrc/package/api.cpp)
  target_link_libraries(lazuli_tests PRIVATE lazuli_compiler GTest::gtest_main)
  target_compile_definitions(lazuli_tests PRIVATE TESTS="${CMAKE_SOURCE_DIR}/tests")
endif()
