# The runtime of packages, which needs no library but those of C and C++. Both distributions build
# it, each into the Python package that `runtime_home` names. scripts/build_runtime.sh builds the
# same files with no CMake.
get_filename_component(root ${CMAKE_CURRENT_LIST_DIR}/.. ABSOLUTE)
file(STRINGS ${root}/pyproject.toml VERSION REGEX "^version = ")
string(REGEX MATCH "[0-9][^\"]*" VERSION "${VERSION}")
find_package(Threads REQUIRED)

file(GLOB runtime_sources CONFIGURE_DEPENDS ${root}/csrc/plan/*.cpp ${root}/csrc/executor/*.cpp
     ${root}/csrc/package/*.cpp)
list(APPEND runtime_sources ${root}/csrc/base/memory.cpp ${root}/csrc/observe/metrics.cpp)
list(FILTER runtime_sources EXCLUDE REGEX "/(executor/openmp|plan/print|plan/verify|package/api).cpp$")
add_library(lazuli_rt STATIC ${runtime_sources})
target_include_directories(lazuli_rt PUBLIC ${root}/csrc ${root}/csrc/package/install/include)
target_include_directories(lazuli_rt SYSTEM PRIVATE ${root}/third_party/pocketfft)
target_compile_options(lazuli_rt PUBLIC -Wall -Wextra -Wno-missing-field-initializers
                                        -Wno-sign-compare -ffp-contract=off)
# The library is to stay under 1 MB. These files only describe things, or read an old format.
set(cold_sources format_1 grid inspect processor quota)
list(TRANSFORM cold_sources REPLACE ".+" "${root}/csrc/package/\\0.cpp")
set_source_files_properties(${cold_sources} PROPERTIES COMPILE_OPTIONS -Os)
target_link_libraries(lazuli_rt PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(lazuli SHARED ${root}/csrc/package/api.cpp)
target_link_libraries(lazuli PRIVATE lazuli_rt)
target_link_options(lazuli PRIVATE LINKER:--gc-sections
                    LINKER:--version-script=${root}/csrc/package/exports.map)
install(TARGETS lazuli DESTINATION ${runtime_home}/lib)
install(DIRECTORY ${root}/csrc/package/install/ DESTINATION ${runtime_home})
install(FILES ${root}/third_party/pocketfft/LICENSE.md DESTINATION ${runtime_home}/licenses/pocketfft)
configure_file(${root}/csrc/package/lazuli.pc.in lazuli.pc @ONLY)
install(FILES ${CMAKE_BINARY_DIR}/lazuli.pc DESTINATION ${runtime_home}/lib/pkgconfig)
# An editable install keeps these apart from the Python sources, which find them by this module.
file(CONFIGURE OUTPUT _installed.py CONTENT "")
install(FILES ${CMAKE_BINARY_DIR}/_installed.py DESTINATION ${runtime_home})
