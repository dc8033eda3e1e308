#include "training/tokens/data_preparation.hpp"

#include <algorithm>
#include <cstddef>
#include <iostream>
#include <string>
#include <utility>

#include "megatrain/io/data/token_format.hpp"
#include "training/support/text.hpp"
#include "training/tokens/byte_files.hpp"
#include "training/tokens/token_cache.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

/// Small files are bundled up to this size. A change to one of them costs the tokenizing of its bundle.
constexpr std::uintmax_t bundle_bytes = 16 * megatrain::MiB;
/// Linux allows a process 65,530 mappings, and a run may map each file several times.
constexpr std::size_t most_byte_files = 10'000;

/// Files in a row that give one entry of the cache, or one file that needs no tokenizer.
struct FileBundle {
  std::size_t group = 0;
  Paths files;
  bool is_text = false;
  std::uintmax_t bytes = 0;
  std::string digest{};
  Paths prepared{};
  PreparedFile::Origin origin = PreparedFile::Origin::given;
};

/// It opens every file, so that a wrong name is reported before any long work.
std::vector<FileBundle> bundle_files(const PrepareRequest& request) {
  const std::size_t most_apart = request.tokenizer_folder.empty() ? most_byte_files : few_files;
  std::vector<FileBundle> bundles;
  for (std::size_t group = 0; group < request.groups.size(); ++group) {
    const bool joins = request.groups[group].size() > most_apart && !request.as_version_0_1;
    bool is_open = false;
    for (const fs::path& file : request.groups[group]) {
      const bool is_text = megatrain::data_format(file) == megatrain::DataFormat::text;
      const std::uintmax_t bytes = fs::file_size(file);
      if (!is_open || !is_text || bundles.back().bytes + bytes > bundle_bytes)
        bundles.push_back({.group = group, .files = {}, .is_text = is_text});
      bundles.back().files.push_back(file);
      bundles.back().bytes += bytes;
      is_open = joins && is_text;
    }
  }
  return bundles;
}

/// Looks up each bundle under the name that `entry_of` gives it, and returns whether all were found.
template <class EntryOf>
bool find_in_cache(const std::vector<FileBundle*>& texts, EntryOf entry_of) {
  bool found_all = true;
  for (FileBundle* bundle : texts) {
    bundle->prepared = find_cached_tokens(entry_of(*bundle));
    bundle->origin = PreparedFile::Origin::cached;
    found_all = found_all && !bundle->prepared.empty();
  }
  return found_all;
}

std::string bundle_entry(FileBundle& bundle, const Tokenization& tokenization,
                         const PrepareArguments& arguments) {
  if (bundle.digest.empty()) bundle.digest = digest_of_files(bundle.files);
  return entry_name(tokenization, arguments, bundle.files.front(), bundle.digest);
}

bool find_stored_tokens(const std::vector<FileBundle*>& texts, const Tokenization& stored,
                        const PrepareRequest& request) {
  if (!stored.tokenizer.empty())
    return find_in_cache(texts,
                         [&](FileBundle& each) { return bundle_entry(each, stored, request.arguments); });
  const fs::path& folder = request.base_folder.empty() ? request.tokenizer_folder : request.base_folder;
  const KeysOfVersion01 keys(stored.revision, folder, request.arguments);
  return request.as_version_0_1 &&
         find_in_cache(texts, [&](const FileBundle& each) { return keys.entry_name(each.files.front()); });
}

void report_cached(const std::vector<FileBundle*>& texts) {
  std::vector<const FileBundle*> cached;
  Index files = 0;
  for (const FileBundle* bundle : texts) {
    if (bundle->prepared.empty()) continue;
    cached.push_back(bundle);
    files += std::ssize(bundle->files);
  }
  if (std::cmp_greater(files, std::min(cached.size(), few_files))) {
    std::cerr << text("megatrain: ", grouped(files), " files are already tokenized in ",
                      token_cache_folder().string(), '\n');
    return;
  }
  for (const FileBundle* bundle : cached) {
    std::cerr << text("megatrain: ", bundle->files.front().string(), " is already tokenized in ",
                      bundle->prepared.front().string(), '\n');
  }
}

Tokenization tokenize(const std::vector<FileBundle*>& texts, const PrepareRequest& request) {
  const PrepareArguments& arguments = request.arguments;
  const bool keeps_stored = request.stored && find_stored_tokens(texts, *request.stored, request);
  const Tokenization used =
      keeps_stored ? *request.stored : Tokenization::of_folder(request.tokenizer_folder);
  const auto entry_of = [&](FileBundle& bundle) { return bundle_entry(bundle, used, arguments); };
  const bool is_complete = keeps_stored || find_in_cache(texts, entry_of);
  report_cached(texts);
  if (is_complete && arguments.showing.empty()) return used;

  const fs::path cache = is_complete ? "" : open_token_cache();
  if (!is_complete) trim_token_cache();
  std::vector<PrepareJob> jobs;
  for (FileBundle* bundle : texts) {
    if (bundle->prepared.empty()) {
      jobs.push_back({.files = bundle->files, .out = cache / (entry_of(*bundle) + ".tokens")});
    } else if (!arguments.showing.empty()) {
      jobs.push_back({.files = bundle->files, .out = {}});
    }
  }
  std::vector<std::string> words = arguments.deciding;
  words.insert(words.end(), arguments.showing.begin(), arguments.showing.end());
  words.push_back("--model=" + fs::absolute(request.tokenizer_folder).string());
  run_prepare(jobs, std::move(words));

  for (FileBundle* bundle : texts) {
    if (!bundle->prepared.empty()) continue;
    bundle->prepared = find_cached_tokens(entry_of(*bundle));
    bundle->origin = PreparedFile::Origin::tokenized;
    if (bundle->prepared.empty())
      throw megatrain::IoError("megatrain-prepare left no tokens of " + bundle->files.front().string());
  }
  if (!is_complete) trim_token_cache();
  return used;
}

void read_as_bytes(const std::vector<FileBundle*>& texts, const PrepareRequest& request) {
  const bool reads_any =
      request.as_version_0_1 || std::ranges::count(request.arguments.deciding, "--format=text") > 0;
  for (FileBundle* bundle : texts) {
    if (!reads_any) std::ranges::for_each(bundle->files, require_plain_text);
    if (bundle->files.size() == 1) continue;
    bundle->prepared = {join_in_cache(bundle->files, bundle_entry(*bundle, {}, {}))};
    bundle->origin = PreparedFile::Origin::cached;
  }
}

void warn_of_unused_arguments(const PrepareRequest& request) {
  for (const auto* unused : {&request.arguments.deciding, &request.arguments.showing}) {
    for (const std::string& argument : *unused) {
      if (argument == "--format=text") continue;
      warn(text(argument, " has no effect on ", request.groups.front().front().string(),
                ", which goes through no tokenizer here"));
    }
  }
}

}  // namespace

PreparedData prepare_data(const PrepareRequest& request) try {
  std::vector<FileBundle> bundles = bundle_files(request);
  std::vector<FileBundle*> texts;
  for (FileBundle& bundle : bundles) {
    if (bundle.is_text) texts.push_back(&bundle);
  }
  PreparedData result;
  if (request.tokenizer_folder.empty() || texts.empty()) {
    read_as_bytes(texts, request);
    warn_of_unused_arguments(request);
  } else {
    result.tokenization = tokenize(texts, request);
  }
  result.groups.resize(request.groups.size());
  for (const FileBundle& bundle : bundles) {
    for (const fs::path& path : bundle.prepared.empty() ? bundle.files : bundle.prepared)
      result.groups[bundle.group].push_back(
          {.path = path, .source = bundle.files.front(), .origin = bundle.origin});
  }
  return result;
} catch (const fs::filesystem_error& error) {
  throw megatrain::IoError(error.what());
}

}  // namespace command
