// The instance's own threads share the rows. Twiddle factors are kept for a few lengths.
#define POCKETFFT_NO_MULTITHREADING
#define POCKETFFT_CACHE_SIZE 8
#include <pocketfft_hdronly.h>

#include "package/routines.h"

namespace lazuli::package {
namespace {

template <class Real>
void transform_rows(const RoutineCall& call) {
  using Complex = std::complex<Real>;
  const int64_t points = call.sizes[1];
  const auto kind = static_cast<Transform>(call.sizes[3]);
  const pocketfft::stride_t real{points * int64_t{sizeof(Real)}, sizeof(Real)};
  const pocketfft::stride_t complex{
      (kind < Transform::FromReal ? points : points / 2 + 1) * int64_t{sizeof(Complex)},
      sizeof(Complex)};
  const pocketfft::stride_t& from = kind == Transform::FromReal ? real : complex;
  const pocketfft::stride_t& to = kind == Transform::ToReal ? real : complex;
  call.for_rows(call.sizes[0], points, [&](int64_t begin, int64_t end) {
    const pocketfft::shape_t shape{static_cast<size_t>(end - begin), static_cast<size_t>(points)};
    const void* in = call.operands[0] + begin * from[0];
    void* out = call.results[0] + begin * to[0];
    if (kind == Transform::FromReal) {
      pocketfft::r2c(shape, from, to, 1, pocketfft::FORWARD, static_cast<const Real*>(in),
                     static_cast<Complex*>(out), Real{1});
    } else if (kind == Transform::ToReal) {
      pocketfft::c2r(shape, from, to, 1, pocketfft::BACKWARD, static_cast<const Complex*>(in),
                     static_cast<Real*>(out), Real{1});
    } else {
      pocketfft::c2c(shape, from, to, {1}, kind == Transform::Forward,
                     static_cast<const Complex*>(in), static_cast<Complex*>(out), Real{1});
    }
  });
}

}  // namespace

void fourier(const RoutineCall& call) {
  call.sizes[2] == sizeof(double) ? transform_rows<double>(call) : transform_rows<float>(call);
}

}  // namespace lazuli::package
