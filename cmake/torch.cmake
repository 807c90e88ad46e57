# Defines lazuli_torch. find_package(Torch) is no use: for PyPI's build it demands a CUDA toolkit.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(STRINGS ${torch_root}/version.py torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9][^+'\"]*" torch_version "${torch_version}")

add_library(lazuli_torch INTERFACE)
target_include_directories(lazuli_torch SYSTEM INTERFACE ${torch_root}/include
                           ${torch_root}/include/torch/csrc/api/include)
target_compile_definitions(lazuli_torch INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_directories(lazuli_torch INTERFACE ${torch_root}/lib)
target_link_libraries(lazuli_torch INTERFACE c10 torch_cpu torch_python)
