#include "package/processor.h"

#include <sched.h>
#include <sys/auxv.h>

#ifndef __aarch64__
#include <cpuid.h>
#endif

#include <cmath>
#include <map>

#include "base/text.h"
#include "package/quota.h"

namespace lazuli::package {

#ifdef __aarch64__

bool has_feature(std::string_view feature) {
  const uint64_t has = getauxval(AT_HWCAP);
  if (feature == "neon") return (has & HWCAP_ASIMD) != 0;
  return feature == "dotprod" && (has & HWCAP_ASIMDDP) != 0;
}

#else

namespace {

struct Leaf {
  // All zeros if the processor does not have it.
  explicit Leaf(unsigned number, unsigned part = 0) {
    __get_cpuid_count(number, part, &a, &b, &c, &d);
  }

  unsigned a = 0, b = 0, c = 0, d = 0;
};

// __builtin_cpu_supports would not do: it reports nothing for a vendor that libgcc does not know.
std::map<std::string_view, bool> detected_features() {
  const Leaf first(1);
  const Leaf seventh(7);
  const unsigned more = seventh.a >= 1 ? Leaf(7, 1).a : 0;
  unsigned saved = 0;  // The registers that the system saves for each thread.
  if ((first.c & bit_OSXSAVE) != 0) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const auto any = [](unsigned word, unsigned bit) { return (word & bit) != 0; };
  const auto ymm = [&](unsigned word, unsigned bit) {
    return (~saved & 0x6) == 0 && any(word, bit);
  };
  const auto zmm = [&](unsigned word, unsigned bit) {
    return (~saved & 0xE6) == 0 && any(word, bit);
  };
  return {
      {"sse2", any(first.d, bit_SSE2)},
      {"sse3", any(first.c, bit_SSE3)},
      {"ssse3", any(first.c, bit_SSSE3)},
      {"sse4.1", any(first.c, bit_SSE4_1)},
      {"sse4.2", any(first.c, bit_SSE4_2)},
      {"popcnt", any(first.c, bit_POPCNT)},
      {"bmi", any(seventh.b, bit_BMI)},
      {"bmi2", any(seventh.b, bit_BMI2)},
      {"avx", ymm(first.c, bit_AVX)},
      {"fma", ymm(first.c, bit_FMA)},
      {"f16c", ymm(first.c, bit_F16C)},
      {"avx2", ymm(seventh.b, bit_AVX2)},
      {"avxvnni", ymm(more, bit_AVXVNNI)},
      {"avx512f", zmm(seventh.b, bit_AVX512F)},
      {"avx512bw", zmm(seventh.b, bit_AVX512BW)},
      {"avx512cd", zmm(seventh.b, bit_AVX512CD)},
      {"avx512dq", zmm(seventh.b, bit_AVX512DQ)},
      {"avx512vl", zmm(seventh.b, bit_AVX512VL)},
      {"avx512vnni", zmm(seventh.c, bit_AVX512VNNI)},
      {"avx512bf16", zmm(more, bit_AVX512BF16)},
  };
}

}  // namespace

bool has_feature(std::string_view feature) {
  static const auto* const features = new std::map(detected_features());
  return features->contains(feature) && features->at(feature);
}

#endif

std::string lacking_for(const Variant& variant) {
  if (variant.architecture != kArchitecture) return "an " + variant.architecture + " processor";
  std::vector<std::string> lacking = variant.features;
  std::erase_if(lacking, has_feature);
  return join(lacking, ", ");
}

int usable_cores() {
  cpu_set_t cores;
  // It fails only if there are more than the set can hold.
  const int allowed =
      sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
  // More threads would spend the quota early in each period, and then all be stopped.
  return static_cast<int>(std::min<double>(allowed, std::ceil(cpu_quota().value_or(allowed))));
}

}  // namespace lazuli::package
