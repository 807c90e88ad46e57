cmake_minimum_required(VERSION 3.24)
project(lazuli_runtime LANGUAGES CXX)

include(../cmake/language.cmake)
set(runtime_home _lazuli_runtime)
include(../cmake/runtime.cmake)
install(DIRECTORY ${root}/src/lazuli_runtime/ DESTINATION ${runtime_home} PATTERN __pycache__ EXCLUDE)
install(FILES ${root}/LICENSE DESTINATION ${runtime_home}/licenses)
install(FILES forward.py DESTINATION . RENAME lazuli_runtime.py)
