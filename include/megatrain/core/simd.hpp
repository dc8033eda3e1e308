// Vector instructions chosen at run time, so that one binary built with no -march flag is fast everywhere.
#pragma once

#include <cstdint>

namespace megatrain {

/// Ordered: a processor that has one has all before it.
enum class Simd : std::uint8_t { portable, avx2, avx512 };

inline Simd best_simd() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Simd::portable;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  return wide ? Simd::avx512 : Simd::avx2;
#else
  return Simd::portable;
#endif
}

namespace detail {

// `flatten` inlines all that `f` calls, so the compiler vectorises the same source for each target.
// clang inlines only `f` itself, so a large function that `f` calls must be marked `always_inline`.
// target_clones would do this too, but crashes on templates under ThreadSanitizer.
template <class F>
[[gnu::flatten]] void run_portable(const F& f) {
  f();
}

#ifdef __x86_64__
template <class F>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_avx2(const F& f) {
  f();
}

template <class F>
[[gnu::target("avx512f,avx512bw,avx512vl,avx512dq,avx2,fma"), gnu::flatten]] void run_avx512(const F& f) {
  f();
}
#endif

/// Calls `f()` compiled for `simd`, which the processor must have.
template <class F>
void with_simd([[maybe_unused]] Simd simd, const F& f) {
#ifdef __x86_64__
  if (simd == Simd::avx512) {
    run_avx512(f);
    return;
  }
  if (simd == Simd::avx2) {
    run_avx2(f);
    return;
  }
#endif
  run_portable(f);
}

}  // namespace detail
}  // namespace megatrain
