#include "training/options/preparation.hpp"

#include <filesystem>
#include <system_error>

#include "training/options/option_set.hpp"

namespace command {

// megatrain-prepare checks the values. A resume knows the data by its tokens, so it needs no rule for these.
void declare_preparation(OptionSet& set, Preparation& preparation) {
  Preparation& p = preparation;
  set.group("Tokenizing, as for megatrain-prepare");
  set.word("format", p.format, "NAME",
           "text, json, jsonl, csv, parquet or arrow (default: by extension and content)");
  set.word("kind", p.kind, "NAME", "The kind of record, such as messages or text (default: by its fields)");
  set.words("field", p.fields, "FIELD=NAME", "Read a field under another name, as in text=body");
  set.words("ignore-field", p.ignored_fields, "NAME", "Fields not to read");
  set.word("encoding", p.encoding, "NAME", "Of files with no byte-order mark (default: UTF-8)");
  set.word("delimiter", p.delimiter, "CHAR", "Of CSV files (default: by the header)");
  set.word("quotes", p.quotes, "csv|none", "Whether quotes enclose a table's cells, or are plain text");
  set.flag("skip-invalid", p.skip_invalid, "Skip and count records that cannot be used");
  set.word("chat-template", p.chat_template, "plain|FILE|MODEL",
           "A template in place of the model's, which the export gets too")
      .store = [&p](const std::string& given) {
    p.chat_template = expand_home(given);
    // So that the run's record holds in any folder.
    if (std::error_code error; given != "plain" && std::filesystem::exists(p.chat_template, error))
      p.chat_template = std::filesystem::absolute(p.chat_template);
  };
  set.flag("as-chat", p.as_chat, "Put prompt and completion through the chat template");
  set.word("template-date", p.template_date, "YYYY-MM-DD", "What a template gets for today's date");
  set.word("template-kwargs", p.template_kwargs, "JSON",
           R"(Arguments for the chat template, as in '{"enable_thinking": false}')");
  set.flag("real-markers", p.real_markers, "Text that spells a turn or end marker becomes that token");
  set.flag("show", p.show, "Print the first samples of each file, with their masks").unrecorded();
  set.integer("show-count", p.show_count, 1, "How many samples --show prints (default: 3)").unrecorded();
}

PrepareArguments prepare_arguments(Preparation preparation) {
  PrepareArguments arguments{.chat_template = preparation.chat_template};
  OptionSet set;
  declare_preparation(set, preparation);
  for (const Option& option : set.all()) {
    if (!option.recorded && !preparation.show) continue;
    for (const std::string& value : option.values()) {
      (option.recorded ? arguments.deciding : arguments.showing)
          .push_back("--" + option.name + (option.flag != nullptr ? "" : '=' + value));
    }
  }
  return arguments;
}

}  // namespace command
