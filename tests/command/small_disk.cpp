// Preloaded, it makes every disk seem to have FREE_BYTES free.
#include <sys/statvfs.h>

#include <cstdlib>

namespace {

template <class Status>
int describe(Status* status) {
  *status = {};
  status->f_bsize = status->f_frsize = 1;
  status->f_blocks = status->f_bfree = status->f_bavail =
      std::strtoull(std::getenv("FREE_BYTES"), nullptr, 10);
  return 0;
}

}  // namespace

int statvfs(const char* /*path*/, struct statvfs* status) noexcept { return describe(status); }
int statvfs64(const char* /*path*/, struct statvfs64* status) noexcept { return describe(status); }
