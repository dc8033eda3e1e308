// Squares 16 MiB of numbers with 1 MiB of device memory. Uploads, kernels and downloads overlap.
#include <iostream>
#include <megatrain/memory/device_arena.hpp>
#include <megatrain/memory/host_arena.hpp>
#include <megatrain/pipeline/stream_pipeline.hpp>

#include "device.hpp"

struct Square {
  mt::DeviceView<const double> in;
  mt::DeviceView<double> out;

  MEGATRAIN_HOST_DEVICE void operator()(mt::Index i) const { out[i] = in[i] * in[i]; }
};

int main() {
  constexpr mt::Index chunks = 64, chunk = 32768;
  Device device;
  mt::HostArena host(device, 16 * mt::MiB);
  const auto data = host.allocate<double>("data", chunks * chunk);
  for (mt::Index i = 0; i < data.size; ++i) data[i] = double(i);

  mt::DeviceArena arena(device, 1 * mt::MiB);
  mt::Ring inputs(device, arena.allocate<double>("inputs", 2 * chunk));  // Two slots each.
  mt::Ring outputs(device, arena.allocate<double>("outputs", 2 * chunk));
  mt::StreamPipeline pipeline(device);
  pipeline.run(
      chunks, inputs, outputs,
      [&](auto& upload, mt::Index n, auto in) { mt::copy(upload, in, data.slice(n * chunk, chunk)); },
      [&](auto& compute, mt::Index, auto in, auto out) { compute.for_each(chunk, Square{in, out}); },
      [&](auto& download, mt::Index n, auto out) { mt::copy(download, data.slice(n * chunk, chunk), out); });
  pipeline.drain();

  mt::Index wrong = 0;
  for (mt::Index i = 0; i < data.size; ++i) wrong += data[i] != double(i * i);
  std::cout << mt::format_bytes(host.used_bytes()) << " went through " << mt::format_bytes(arena.used_bytes())
            << " on the " << device.info().name << ", and " << wrong << " results are wrong\n";
  return wrong == 0 ? 0 : 1;
}
