#include "training/tokens/data_preparation.hpp"

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "megatrain/io/data/token_format.hpp"
#include "training/support/text.hpp"
#include "training/tokens/byte_files.hpp"
#include "training/tokens/picture_files.hpp"
#include "training/tokens/prepare_process.hpp"
#include "training/tokens/token_cache.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

/// Small files are bundled up to this size. A change to one of them costs the tokenizing of its whole bundle.
constexpr std::uintmax_t most_bundle_bytes = 16 * megatrain::MiB;
/// Texts that are read as bytes are bundled only beyond this number. Linux allows a process 65,530 mappings,
/// and a run may map each file several times.
constexpr std::size_t most_byte_files_apart = 10'000;

/// Consecutive files of one group that share an entry of the cache. A token file is always a bundle by
/// itself.
struct FileBundle {
  std::size_t group = 0;
  Paths files{};
  bool is_text = false;  ///< Anything but a token file is text.
  std::uintmax_t bytes = 0;
  std::string digest{};  ///< It takes reading the files, so it stays empty until a key needs it.
  Paths prepared{};      ///< The files of the cache that stand for `files`, once they are known.
  PreparedFile::Origin origin = PreparedFile::Origin::given;
};

/// The bundles that are not token files.
using TextBundles = std::vector<FileBundle*>;

/// Divides the request's files into bundles. It opens every file, so a wrong name shows before any long work.
std::vector<FileBundle> bundle_files(const PrepareRequest& request) {
  const std::size_t most_apart =
      request.tokenizer_folder.empty() ? most_byte_files_apart : most_files_tokenized_apart;
  std::vector<FileBundle> bundles;
  for (std::size_t group = 0; group < request.groups.size(); ++group) {
    const bool joins_files = request.groups[group].size() > most_apart && !request.as_version_0_1;
    bool last_bundle_is_open = false;
    for (const fs::path& file : request.groups[group]) {
      const bool is_text = megatrain::data_format(file) == megatrain::DataFormat::text;
      const std::uintmax_t bytes = fs::file_size(file);
      const bool fits_last_bundle =
          last_bundle_is_open && is_text && bundles.back().bytes + bytes <= most_bundle_bytes;
      if (!fits_last_bundle) bundles.push_back({.group = group, .is_text = is_text});
      bundles.back().files.push_back(file);
      bundles.back().bytes += bytes;
      last_bundle_is_open = joins_files && is_text;
    }
  }
  return bundles;
}

std::string entry_of_bundle(FileBundle& bundle, const Tokenization& tokenization,
                            const PrepareArguments& arguments) {
  if (bundle.digest.empty()) bundle.digest = digest_of_files(bundle.files);
  return entry_name(tokenization, arguments, bundle.files.front(), bundle.digest);
}

/// Returns the entry that megatrain-prepare writes for a bundle. For a model that takes images, that is the
/// one for data with pictures, since only preparing shows whether there are any.
std::string entry_to_write(const std::string& entry, const FileBundle& bundle,
                           const PrepareRequest& request) {
  if (!request.takes_images) return entry;
  return entry_name_with_pictures(entry, bundle.files, request.tokenizer_folder);
}

/// Returns the bundle's tokens, unless the cache lacks them, or one of their pictures has changed.
Paths find_tokens_of_bundle(const std::string& entry, const FileBundle& bundle, const PrepareRequest& request,
                            Listener& listener) {
  const Paths without_pictures = find_cached_tokens(entry, listener);
  if (!without_pictures.empty() || !request.takes_images) return without_pictures;
  const Paths with_pictures = find_cached_tokens(entry_to_write(entry, bundle, request), listener);
  if (have_unchanged_pictures(with_pictures)) return with_pictures;
  remove_cached_tokens(with_pictures);  // The new entry may consist of another number of files.
  return {};
}

/// Returns the tokens that megatrain-prepare has just written. Without pictures they get the name `entry`,
/// under which they are found wherever the data lies.
Paths take_new_tokens(const std::string& entry, const FileBundle& bundle, const PrepareRequest& request,
                      Listener& listener) {
  const std::string written = entry_to_write(entry, bundle, request);
  if (written != entry) {
    const Paths files = find_cached_tokens(written, listener);
    if (depend_on_pictures(files)) return files;
    rename_cached_tokens(files, entry);
  }
  return find_cached_tokens(entry, listener);
}

/// Looks each bundle up under the name that `entry_of` gives it, and returns whether all were found.
bool find_in_cache(const TextBundles& texts, const std::function<std::string(FileBundle&)>& entry_of,
                   const PrepareRequest& request, Listener& listener) {
  bool found_all = true;
  for (FileBundle* bundle : texts) {
    bundle->prepared = find_tokens_of_bundle(entry_of(*bundle), *bundle, request, listener);
    bundle->origin = PreparedFile::Origin::cached;
    if (bundle->prepared.empty()) found_all = false;
  }
  return found_all;
}

/// Looks for the very tokens that the resumed run has trained on, and returns whether all were found.
bool find_stored_tokens(const TextBundles& texts, const PrepareRequest& request, Listener& listener) {
  if (!request.stored) return false;
  const Tokenization& stored = *request.stored;
  if (!stored.tokenizer.empty()) {
    const auto entry_of = [&](FileBundle& bundle) {
      return entry_of_bundle(bundle, stored, request.arguments);
    };
    return find_in_cache(texts, entry_of, request, listener);
  }

  // Version 0.1 stored no digest of the tokenizer, so its keys are made again from the tokenizer's files.
  const fs::path& folder = request.base_folder.empty() ? request.tokenizer_folder : request.base_folder;
  const KeysOfVersion01 keys(stored.revision, folder, request.arguments);
  const auto entry_of = [&](const FileBundle& bundle) { return keys.entry_name(bundle.files.front()); };
  return request.as_version_0_1 && find_in_cache(texts, entry_of, request, listener);
}

/// Tells the user which files need no tokenizing: each by name if they are few, and otherwise their number.
void report_cached(const TextBundles& texts, Listener& listener) {
  std::vector<const FileBundle*> cached;
  Index files = 0;
  for (const FileBundle* bundle : texts) {
    if (bundle->prepared.empty()) continue;
    cached.push_back(bundle);
    files += std::ssize(bundle->files);
  }
  const bool has_joined_files = files > std::ssize(cached);
  if (has_joined_files || cached.size() > most_files_tokenized_apart) {
    listener.on_notice(
        text(grouped(files), " files are already tokenized in ", token_cache_folder().string()));
    return;
  }
  for (const FileBundle* bundle : cached) {
    listener.on_notice(
        text(bundle->files.front().string(), " is already tokenized in ", bundle->prepared.front().string()));
  }
}

std::vector<std::string> command_line_of_prepare(const PrepareRequest& request) {
  std::vector<std::string> words = request.arguments.deciding;
  words.insert(words.end(), request.arguments.showing.begin(), request.arguments.showing.end());
  words.push_back("--model=" + fs::absolute(request.tokenizer_folder).string());
  return words;
}

/// Sets each bundle's `prepared`, and returns the tokenization that those files have.
Tokenization tokenize_bundles(const TextBundles& texts, const PrepareRequest& request, Listener& listener) {
  // 1. A resumed run goes on with its own tokens, even if today's tokenization would give others. If any of
  //    them is gone, all files get today's, and the comparison of the runs then finds any change.
  const bool has_stored_tokens = find_stored_tokens(texts, request, listener);
  const Tokenization tokenization =
      has_stored_tokens ? *request.stored : Tokenization::of_folder(request.tokenizer_folder);
  const auto entry_of = [&](FileBundle& bundle) {
    return entry_of_bundle(bundle, tokenization, request.arguments);
  };
  const bool all_are_cached = has_stored_tokens || find_in_cache(texts, entry_of, request, listener);
  report_cached(texts, listener);
  const bool shows_samples = !request.arguments.showing.empty();
  if (all_are_cached && !shows_samples) return tokenization;

  // 2. One process tokenizes what is missing. With --show it also reads the other files, but writes nothing.
  fs::path cache;
  if (!all_are_cached) {
    cache = open_token_cache();
    trim_token_cache();
  }
  std::vector<PrepareJob> jobs;
  for (FileBundle* bundle : texts) {
    if (bundle->prepared.empty()) {
      const std::string entry = entry_to_write(entry_of(*bundle), *bundle, request);
      jobs.push_back({.files = bundle->files, .out = cache / (entry + ".tokens")});
    } else if (shows_samples) {
      jobs.push_back({.files = bundle->files});
    }
  }
  run_prepare(jobs, command_line_of_prepare(request));

  // 3. The new entries are looked up like any other, since one job may have written several files.
  for (FileBundle* bundle : texts) {
    if (!bundle->prepared.empty()) continue;
    bundle->prepared = take_new_tokens(entry_of(*bundle), *bundle, request, listener);
    bundle->origin = PreparedFile::Origin::tokenized;
    if (bundle->prepared.empty())
      throw megatrain::IoError("megatrain-prepare left no tokens of " + bundle->files.front().string());
  }
  if (!all_are_cached) trim_token_cache();
  return tokenization;
}

/// Checks texts that are read as bytes. A bundle of several files is joined into one file of the cache.
void prepare_byte_bundles(const TextBundles& texts, const PrepareRequest& request) {
  const bool takes_any_bytes =
      request.as_version_0_1 || std::ranges::count(request.arguments.deciding, "--format=text") > 0;
  for (FileBundle* bundle : texts) {
    if (!takes_any_bytes) std::ranges::for_each(bundle->files, require_plain_text);
    if (bundle->files.size() == 1) continue;
    const std::string entry = entry_of_bundle(*bundle, Tokenization{}, PrepareArguments{});
    bundle->prepared = {join_in_cache(bundle->files, entry)};
    bundle->origin = PreparedFile::Origin::cached;
  }
}

void warn_of_unused_arguments(const PrepareRequest& request, Listener& listener) {
  for (const auto* arguments : {&request.arguments.deciding, &request.arguments.showing}) {
    for (const std::string& argument : *arguments) {
      if (argument == "--format=text") continue;  // This one has an effect: it allows any bytes.
      listener.on_warning(text(argument, " has no effect on ", request.groups.front().front().string(),
                               ", which goes through no tokenizer here"));
    }
  }
}

PreparedData prepare_bundles(const PrepareRequest& request, Listener& listener) {
  std::vector<FileBundle> bundles = bundle_files(request);
  TextBundles texts;
  for (FileBundle& bundle : bundles) {
    if (bundle.is_text) texts.push_back(&bundle);
  }

  PreparedData result;
  if (request.tokenizer_folder.empty() || texts.empty()) {
    prepare_byte_bundles(texts, request);
    warn_of_unused_arguments(request, listener);
  } else {
    result.tokenization = tokenize_bundles(texts, request, listener);
  }

  result.groups.resize(request.groups.size());
  for (const FileBundle& bundle : bundles) {
    const Paths& paths = bundle.prepared.empty() ? bundle.files : bundle.prepared;
    for (const fs::path& path : paths)
      result.groups[bundle.group].push_back(
          {.path = path, .source = bundle.files.front(), .origin = bundle.origin});
  }
  return result;
}

}  // namespace

PreparedData prepare_data(const PrepareRequest& request, Listener& listener) {
  try {
    return prepare_bundles(request, listener);
  } catch (const fs::filesystem_error& error) {
    throw megatrain::IoError(error.what());
  }
}

}  // namespace command
