#include "training/workload/gpu_presence.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <system_error>

namespace command {
namespace {

bool user_hides_gpus() {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && (std::string_view(visible).empty() || std::string_view(visible) == "-1");
}

/// This finds a card that has no driver, or that a container was not given.
bool pci_bus_has_gpu() {
  std::error_code no_bus;
  for (const auto& device : std::filesystem::directory_iterator("/sys/bus/pci/devices", no_bus)) {
    std::string vendor;
    std::string kind;
    std::ifstream(device.path() / "vendor") >> vendor;
    std::ifstream(device.path() / "class") >> kind;
    if (vendor == "0x10de" && kind.starts_with("0x03")) return true;  // NVIDIA, and a display controller.
  }
  return false;
}

/// This finds a card that is on no visible bus, as under WSL or in a Jetson. A driver that fails to start
/// counts too, unless it says that there is no device.
bool driver_has_gpu() {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);  // It may start threads, so it is never closed.
  if (driver == nullptr) return false;
  const auto initialize = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  if (initialize == nullptr) return true;
  constexpr int stub_library = 34;
  constexpr int no_device = 100;
  const int status = initialize(0);
  return status != stub_library && status != no_device;
}

}  // namespace

bool has_visible_gpu() {
  if (user_hides_gpus()) return false;
  std::error_code missing;
  return std::filesystem::exists("/dev/nvidiactl", missing) || pci_bus_has_gpu() || driver_has_gpu();
}

}  // namespace command
