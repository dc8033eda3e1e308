#include "model_files.hpp"

namespace megatrain::test {
namespace {

/// The files of an export whose source has `given`, and 1 as the EOS of its config.json.
detail::ExportFiles exported_with(const ChatSettings& chat, const detail::ExportFiles& given) {
  const TempDir dir;
  const detail::Json config = small_config("qwen2", R"("bos_token_id": 0, "eos_token_id": 1)");
  dir.write("config.json", config.dump());
  for (const auto& [name, content] : given) dir.write(name, content);
  detail::ExportFiles files = ModelExport(Architecture(config), {.source = dir.path(), .chat = chat}).files();
  files.erase("config.json");
  return files;
}

}  // namespace

TEST_CASE("an export stops on the tokens that ended its answers, beside all that it stopped on") {
  const auto generation = [](const detail::ExportFiles& given) {
    return detail::Json::parse(exported_with({.stop_tokens = {3}}, given).at("generation_config.json"))
        .dump();
  };
  CHECK(generation({}) == R"({"bos_token_id":0,"eos_token_id":[1,3]})");
  CHECK(generation({{"generation_config.json", R"({"top_k": 5})"}}) == R"({"eos_token_id":[1,3],"top_k":5})");
  CHECK(generation({{"generation_config.json", R"({"eos_token_id": [4, 2], "_from_model_config": true})"}}) ==
        R"({"eos_token_id":[4,2,3]})");
  CHECK_THROWS_WITH(generation({{"generation_config.json", "{"}}),
                    doctest::Contains("generation_config.json is not valid JSON"));
}

TEST_CASE("an export has the templates that it was trained with, and no others") {
  const detail::ExportFiles source{{"tokenizer_config.json", R"({"chat_template": "old", "eos_token": "e"})"},
                                   {"chat_template.json", "{}"},
                                   {"additional_chat_templates/rag.jinja", "old"}};
  CHECK((exported_with({.templates = {{"default", "new"}, {"tool_use", "tools"}}}, source) ==
         detail::ExportFiles{{"tokenizer_config.json", "{\n  \"eos_token\": \"e\"\n}\n"},
                             {"chat_template.jinja", "new"},
                             {"additional_chat_templates/tool_use.jinja", "tools"}}));
  CHECK(exported_with({.templates = {{"default", "new"}}}, {{"tokenizer_config.json", R"({"a": Infinity})"}})
            .size() == 2);
  CHECK_THROWS_WITH(exported_with({.templates = {{"../a", "new"}}}, {}),
                    doctest::Contains("cannot be named"));
}

TEST_CASE("files that already have the template and the stop tokens are exported as they are") {
  const ChatSettings chat{.templates = {{"default", "own"}}, .stop_tokens = {3}};
  for (const detail::ExportFiles& source :
       {detail::ExportFiles{{"tokenizer_config.json", R"({"chat_template":"own"})"},
                            {"generation_config.json", R"({"eos_token_id":3})"}},
        detail::ExportFiles{{"chat_template.jinja", "own"},
                            {"generation_config.json", R"({"eos_token_id":[3,1]})"}}}) {
    CHECK((exported_with(chat, source) == source));
  }
}

TEST_CASE("an export names the class of tokenizer that follows tokenizer.json") {
  const std::string tokenizer =
      R"({"added_tokens": [{"id": 0, "content": "<a>"}, {"id": 1, "content": "<z>"}]})";
  const auto exported = [&](const std::string& config) {
    return detail::Json::parse(
        exported_with({}, {{"tokenizer.json", tokenizer}, {"tokenizer_config.json", config}})
            .at("tokenizer_config.json"));
  };
  CHECK(exported(R"({"tokenizer_class": "LlamaTokenizerFast", "eos_token": "e", "auto_map": {}})").dump() ==
        R"({"eos_token":"e","model_input_names":["input_ids","attention_mask"],"padding_side":"left",)"
        R"("tokenizer_class":"PreTrainedTokenizerFast"})");
  CHECK(exported("{}").dump() ==
        R"({"bos_token":"<a>","eos_token":"<z>","model_input_names":["input_ids","attention_mask"],)"
        R"("tokenizer_class":"PreTrainedTokenizerFast"})");

  // Without tokenizer.json the class makes the rules, and without an EOS in any file it names that.
  const std::pair<const std::string, std::string> named{"tokenizer_config.json",
                                                        R"({"tokenizer_class": "GPT2Tokenizer"})"};
  for (const detail::ExportFiles& source : {detail::ExportFiles{named, {"vocab.json", "{}"}},
                                            detail::ExportFiles{named, {"tokenizer.json", "{}"}}}) {
    CHECK((exported_with({}, source) == source));
  }
}

}  // namespace megatrain::test
