# Run as a script by every build: fails if a source includes what its folder may not use.
# A folder may use itself, base, observe, and what its line names. `llvm` and `torch` stand for those
# libraries' headers. LLVM's containers are open to all but the runtime, whose target lacks the path.
cmake_minimum_required(VERSION 3.24)
set(layers
    "base"
    "observe"
    "ir"
    "passes ir"
    "loops ir plan"
    "plan"
    "executor plan"
    "package plan executor"
    "cpu/select ir loops plan"
    "cpu/codegen plan cpu/select llvm"
    "cpu/jit loops plan executor cpu/select cpu/codegen llvm"
    "cpu ir executor cpu/select cpu/jit"
    "packager ir loops plan executor package cpu/select cpu/jit"
    "stablehlo ir"
    "xla ir passes stablehlo"
    "trace ir torch"
    "lower ir trace torch"
    "runtime ir passes executor cpu stablehlo xla trace lower torch"
    "device ir xla trace lower runtime torch"
    "fx ir passes packager stablehlo xla trace lower runtime device torch"
    "cpython torch"
    "python cpython ir cpu cpu/jit packager stablehlo xla trace lower runtime device fx llvm torch")

function(layer_of path variable)
  string(REGEX MATCH "^cpu/[a-z]+/|^[A-Za-z0-9]+/" folder "${path}")
  string(REGEX REPLACE "/$" "" folder "${folder}")
  string(REGEX REPLACE "^(ATen|c10|pybind11)$" "torch" folder "${folder}")
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

foreach(line IN LISTS layers)
  separate_arguments(line)
  list(GET line 0 folder)
  set(allowed_${folder} ${line} base observe sys dlpack internal)
endforeach()

file(GLOB_RECURSE files RELATIVE ${ROOT} ${ROOT}/*.cpp ${ROOT}/*.h)
foreach(file IN LISTS files)
  layer_of(${file} user)
  file(STRINGS ${ROOT}/${file} includes REGEX "^#include .[A-Za-z0-9]+/")
  list(FILTER includes EXCLUDE REGEX "<llvm/ADT/")
  foreach(include IN LISTS includes)
    string(REGEX MATCH "[A-Za-z0-9]+/[^\">]*" path "${include}")
    layer_of(${path} used)
    if(NOT used IN_LIST allowed_${user})
      message(SEND_ERROR "csrc/${file} includes ${path}, but ${user} may not use ${used}.")
    endif()
  endforeach()
endforeach()
