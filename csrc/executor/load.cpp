// Puts a kernel's image into executable memory.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/error.h"
#include "executor/run.h"

namespace lazuli::executor {
namespace {

// PyTorch exports SLEEF. It is never loaded for that alone.
void* sleef() {
  static void* const library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return library;
}

// By name, since a Python extension's own dependencies are not searched by default.
void* library_function(const std::string& name) {
  static const std::array libraries{dlopen("libm.so.6", RTLD_LAZY),
                                    dlopen("libgcc_s.so.1", RTLD_LAZY), sleef()};
  for (void* library : libraries) {
    if (void* address = dlsym(library, name.c_str())) return address;
  }
  throw std::runtime_error(str("lazuli: a kernel calls ", name, ", which the C library lacks"));
}

}  // namespace

bool has_vector_math(int vector_bytes) {
  const std::string name = str("Sleef_expd", vector_bytes / sizeof(double), "_u10");
  return sleef() != nullptr && dlsym(sleef(), name.c_str()) != nullptr;
}

Code load(const plan::Image& image) {
  const size_t size = image.bytes.size();
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw OutOfMemory("lazuli: cannot allocate memory for a kernel");
  char* start = static_cast<char*>(mapped);
  Code code(start + image.entry, [mapped, size](void*) { munmap(mapped, size); });
  std::ranges::copy(image.bytes, start);
  for (const plan::Image::Import& import : image.imports) {
    const auto address = reinterpret_cast<uintptr_t>(library_function(import.name));
    std::memcpy(start + import.offset, &address, sizeof(address));
  }
  if (mprotect(mapped, size, PROT_READ | PROT_EXEC) != 0) {
    throw std::system_error(errno, std::generic_category(),
                            "lazuli: cannot make a kernel executable");
  }
  __builtin___clear_cache(start, start + size);
  return code;
}

}  // namespace lazuli::executor
