// The libFuzzer program of one target. run.sh builds it, and names the target in two macros.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <ctime>
#include <iomanip>
#include <optional>

#include "fuzz/mutator.hpp"
#include FUZZ_HEADER

namespace {

using Target = megatrain::test::fuzz::FUZZ_TARGET;

std::size_t to_end_of_page(std::size_t bytes) { return -bytes % static_cast<std::size_t>(::getpagesize()); }

void write_seeds(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder / "corpus");
  int number = 0;
  for (const std::string& seed : Target::seeds())
    std::ofstream(folder / "corpus" / ("seed-" + std::to_string(++number)), std::ios::binary) << seed;
  std::ofstream words(folder / "words");
  for (const std::string& word : Target::words()) {
    words << '"' << std::hex << std::setfill('0');
    for (const unsigned char byte : word) words << "\\x" << std::setw(2) << static_cast<int>(byte);
    words << "\"\n";
  }
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {

// A read behind a mapped file finds zeros up to the end of the page. This makes it an error.
void* __real_mmap(void*, std::size_t, int, int, int, off_t);
void* __wrap_mmap(void* wanted, std::size_t bytes, int protection, int flags, int file, off_t offset) {
  void* address = __real_mmap(wanted, bytes, protection, flags, file, offset);
  if (address != MAP_FAILED && file >= 0)
    ASAN_POISON_MEMORY_REGION(static_cast<char*>(address) + bytes, to_end_of_page(bytes));
  return address;
}

int __real_munmap(void*, std::size_t);
int __wrap_munmap(void* address, std::size_t bytes) {
  ASAN_UNPOISON_MEMORY_REGION(static_cast<char*>(address) + bytes, to_end_of_page(bytes));
  return __real_munmap(address, bytes);
}

int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  if (const char* folder = std::getenv("MEGATRAIN_FUZZ_SEEDS")) write_seeds(folder);
  return 0;
}

std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);
std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most, unsigned seed) {
  if (seed % 2 == 0) return LLVMFuzzerMutate(data, size, most);
  static const std::vector<std::string> words = Target::words();
  char* text = reinterpret_cast<char*>(data);
  return megatrain::test::fuzz::Mutator({text, size}, words, megatrain::Random(seed))
      .mutate()
      .copy(text, most);
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static std::optional<Target> target(std::in_place);
  if (!target) return 0;
  megatrain::test::fuzz::accepts(*target, {reinterpret_cast<const char*>(data), size});

  // libFuzzer's own limit counts the time in which a busy machine runs other programs. SIGUSR1 ends it in
  // order.
  static const char* seconds = std::getenv("MEGATRAIN_FUZZ_SECONDS");
  if (seconds != nullptr && std::clock() / CLOCKS_PER_SEC >= std::stol(seconds)) {
    target.reset();  // libFuzzer will run no destructor, and the folder would stay.
    std::raise(SIGUSR1);
  }
  return 0;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
