// Preloaded, it makes every disk seem to have as many bytes free as the file FREE_BYTES_FILE says just now.
#include <sys/statvfs.h>

#include <cstdio>
#include <cstdlib>

namespace {

template <class Status>
int describe(Status* status) {
  char digits[32]{};
  if (std::FILE* file = std::fopen(std::getenv("FREE_BYTES_FILE"), "r")) {
    std::fgets(digits, sizeof digits, file);
    std::fclose(file);
  }
  *status = {};
  status->f_bsize = status->f_frsize = 1;
  status->f_blocks = 1UL << 40U;
  status->f_bfree = status->f_bavail = std::strtoull(digits, nullptr, 10);
  return 0;
}

}  // namespace

int statvfs(const char* /*path*/, struct statvfs* status) noexcept { return describe(status); }
int statvfs64(const char* /*path*/, struct statvfs64* status) noexcept { return describe(status); }
