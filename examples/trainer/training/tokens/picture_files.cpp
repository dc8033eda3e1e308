#include "training/tokens/picture_files.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <functional>

#include "training/support/text.hpp"

namespace command {
namespace {

constexpr const char* skipped_pictures_note = "skipped_pictures";

/// Calls `test` with each picture of the file, until it returns false.
bool holds_for_all_pictures(const megatrain::TokenFile& file,
                            const std::function<bool(const megatrain::Picture&)>& test) {
  for (Index sample = 0; file.has_pictures() && sample < file.samples(); ++sample) {
    if (!std::ranges::all_of(file.pictures_of(sample), test)) return false;
  }
  return true;
}

bool is_unchanged_picture(const megatrain::Picture& picture) {
  struct stat status{};
  return ::stat(picture.file.c_str(), &status) == 0 && status.st_size == picture.file_bytes &&
         status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec == picture.file_nanoseconds;
}

}  // namespace

bool depend_on_pictures(const Paths& token_files) {
  return std::ranges::any_of(token_files, [](const std::filesystem::path& path) {
    const megatrain::TokenFile file(path);
    return file.has_pictures() || file.has_note(skipped_pictures_note);
  });
}

bool have_unchanged_pictures(const Paths& token_files) {
  return std::ranges::all_of(token_files, [](const std::filesystem::path& path) {
    const megatrain::TokenFile file(path);
    return !file.has_note(skipped_pictures_note) && holds_for_all_pictures(file, is_unchanged_picture);
  });
}

void require_usable_pictures(const megatrain::TokenFile& file, const std::filesystem::path& source,
                             const ModelSource& model) {
  const Index side = model.image_input().grid.token_size();
  const auto fits_model = [side](const megatrain::Picture::View& view) {
    return view.height % side == 0 && view.width % side == 0 &&
           view.tokens == (view.height / side) * (view.width / side);
  };
  const bool all_fit = holds_for_all_pictures(file, [&](const megatrain::Picture& picture) {
    if (::access(picture.file.c_str(), R_OK) != 0) {
      throw megatrain::IoError(text(source.string(), " refers to ", printable(picture.file.string()),
                                    ", which cannot be read; put that back, or prepare the data again"));
    }
    return std::ranges::all_of(picture.views, fits_model);
  });
  if (all_fit) return;
  throw megatrain::InvalidArgument(text("the images of ", source.string(), " were not prepared for ",
                                        model.name(), ", which has a token for ", side, " x ", side,
                                        " pixels; prepare them with this model's own image processor"));
}

}  // namespace command
