#include "run_folder.hpp"

#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "text.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;
using megatrain::IoError;

bool has_content(const fs::path& path) { return fs::exists(path) && !fs::is_empty(path); }

fs::path default_stem(const Options& options) {
  const fs::path model =
      fs::absolute(options.model.empty() ? options.preset : options.model).lexically_normal();
  return "runs" / (model.has_filename() ? model : model.parent_path()).filename();
}

/// The first of runs/tiny, runs/tiny-2, ... that does not exist.
fs::path unused_name(const fs::path& stem) {
  fs::path name = stem;
  for (Index number = 2; fs::exists(fs::symlink_status(name)); ++number)
    name = text(stem.string(), '-', number);
  return name;
}

}  // namespace

RunFolder::RunFolder(const Options& options) : path_(options.out) {
  if (options.out.empty()) {
    stem_ = default_stem(options);
    require_writable(stem_.parent_path(), "--out");
    path_ = unused_name(stem_);
  } else {
    require_writable(path_, "--out");
    check_earlier_run(options);
  }
}

void RunFolder::check_earlier_run(const Options& options) const {
  if (!has_content(metrics()) && !has_content(model())) return;
  if (!options.overwrite) {
    throw IoError(path_.string() +
                  " holds an earlier run; choose another --out, or add --overwrite to replace it");
  }
  for (const auto* files : {&options.data, &options.eval_data}) {
    for (const std::string& file : *files) {
      std::error_code missing;
      if (!fs::equivalent(file, metrics(), missing)) continue;
      throw IoError("the run would overwrite its own data, " + file + "; choose another --out");
    }
  }
  if (options.export_type == "none" && has_content(model())) {
    warn(model().string() + " stays the earlier run's model, since this run exports none");
  }
}

void RunFolder::create() {
  // Creating a folder claims its name, so runs that start together get one each.
  while (!fs::create_directories(path_) && !stem_.empty()) path_ = unused_name(stem_);
}

void require_writable(const fs::path& folder, const std::string& option) {
  fs::path existing = fs::absolute(folder);
  for (std::error_code ignored; !fs::exists(existing, ignored);) existing = existing.parent_path();
  const bool is_folder = fs::is_directory(existing);
  if (is_folder && ::access(existing.c_str(), W_OK | X_OK) == 0) return;
  const std::string cause = is_folder ? std::generic_category().message(errno) : "it is not a folder";
  throw IoError(text("cannot write in ", existing.string(), ": ", cause, "; choose another ", option));
}

}  // namespace command
