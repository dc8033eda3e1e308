#include "training/options/preparation.hpp"

#include <filesystem>
#include <system_error>

#include "training/options/option_set.hpp"
#include "training/support/files.hpp"

namespace command {
namespace {

void declare_chat_template(OptionSet& set, std::string& chat_template) {
  Option& option = set.word("chat-template", chat_template, "plain|FILE|MODEL",
                            "A template in place of the model's, which the export gets too");
  option.store = [&chat_template](const std::string& given) {
    chat_template = expand_home(given);
    // A path becomes absolute, so that the run's options.toml works from any working directory.
    std::error_code missing;
    if (given != "plain" && std::filesystem::exists(chat_template, missing))
      chat_template = std::filesystem::absolute(chat_template);
  };
}

}  // namespace

// A resume compares the tokens themselves, so it lets all of these options change.
void declare_preparation_section(OptionSet& set, PreparationOptions& preparation) {
  set.section("Tokenizing, as for megatrain-prepare");
  set.word("format", preparation.format, "NAME",
           "text, json, jsonl, csv, parquet or arrow (default: by extension and content)");
  set.word("kind", preparation.kind, "NAME",
           "The kind of record, such as messages or text (default: by its fields)");
  set.words("field", preparation.fields, "FIELD=NAME", "Read a field under another name, as in text=body");
  set.words("ignore-field", preparation.ignored_fields, "NAME", "Fields not to read");
  set.word("encoding", preparation.encoding, "NAME", "Of files with no byte-order mark (default: UTF-8)");
  set.word("delimiter", preparation.delimiter, "CHAR", "Of CSV files (default: by the header)");
  set.word("quotes", preparation.quotes, "csv|none",
           "Whether quotes enclose a table's cells, or are plain text");
  set.flag("skip-invalid", preparation.skip_invalid, "Skip and count records that cannot be used");
  declare_chat_template(set, preparation.chat_template);
  set.flag("as-chat", preparation.as_chat, "Put prompt and completion through the chat template");
  set.word("template-date", preparation.template_date, "YYYY-MM-DD", "What a template gets for today's date");
  set.word("template-kwargs", preparation.template_kwargs, "JSON",
           R"(Arguments for the chat template, as in '{"enable_thinking": false}')");
  set.flag("real-markers", preparation.real_markers,
           "Text that spells a turn or end marker becomes that token");
  set.integer("max-pixels", preparation.max_pixels, 1,
              "The most pixels that an image is resized to (default: the processor's; Qwen: 1048576)");
  set.flag("show", preparation.show, "Print the first samples of each file, with their masks").unrecorded();
  set.integer("show-count", preparation.show_count, 1, "How many samples --show prints (default: 3)")
      .unrecorded();
}

PrepareArguments prepare_arguments(PreparationOptions preparation) {
  PrepareArguments arguments{.chat_template = preparation.chat_template};
  OptionSet set;
  declare_preparation_section(set, preparation);
  for (const Option& option : set.all()) {
    const bool only_shows = !option.is_recorded;
    if (only_shows && !preparation.show) continue;
    Words& list = only_shows ? arguments.showing : arguments.deciding;
    for (const std::string& value : option.values())
      list.push_back("--" + option.name + (option.flag != nullptr ? "" : '=' + value));
  }
  return arguments;
}

}  // namespace command
