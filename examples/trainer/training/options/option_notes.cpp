#include "training/options/option_notes.hpp"

#include "training/options/declarations.hpp"

namespace command {

Notes note_options(Options options, OnResume policy) {
  Notes notes;
  const OptionSet set = declare_run_options(options);
  for (const Option& option : set.all()) {
    if (option.resume != policy) continue;
    std::string& note = notes["--" + option.name];
    if (option.flag != nullptr) {
      note = *option.flag ? "on" : "off";
    } else {
      note = printable(join(option.values(), " "));
    }
  }
  return notes;
}

Notes note_decisive_options(const Options& options) {
  Notes notes = note_options(options, OnResume::asks);
  notes.merge(note_options(options, OnResume::refused));
  return notes;
}

std::string spell_options(Options options, OnResume policy) {
  Words words;
  const OptionSet set = declare_run_options(options);
  for (const Option& option : set.all()) {
    const Words values = option.values();
    if (option.resume != policy || values.empty()) continue;
    words.push_back("--" + option.name);
    if (option.flag == nullptr) words.push_back(join(values, " "));
  }
  return join(words, " ");
}

}  // namespace command
