// The tokenizer of a model whose tokens are bytes, in the files that transformers reads.
#pragma once

#include <map>
#include <string>

#include "megatrain/io/json.hpp"

namespace megatrain::detail {

/// Byte-level BPE spells each byte as a printable character: itself if it is one, or else the next unused one
/// from U+0100. With no merges, a token is a byte.
inline Json byte_vocabulary() {
  Json vocabulary;
  unsigned unused = 0x100;
  for (unsigned byte = 0; byte < 0x100; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const unsigned code = printable ? byte : unused++;
    const std::string utf8 = code < 0x80 ? std::string{static_cast<char>(code)}
                                         : std::string{static_cast<char>(0xC0U | (code >> 6U)),
                                                       static_cast<char>(0x80U | (code & 0x3FU))};
    vocabulary[utf8] = byte;
  }
  return vocabulary;
}

/// Each file's content by its name.
inline std::map<std::string, std::string> byte_tokenizer_files() {
  const Json bytes = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  const Json tokenizer = {
      {"version", "1.0"},
      {"added_tokens", Json::array()},
      {"pre_tokenizer", bytes},
      {"decoder", bytes},
      {"model", {{"type", "BPE"}, {"vocab", byte_vocabulary()}, {"merges", Json::array()}}}};
  const Json config = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                       {"model_input_names", Json::array({"input_ids", "attention_mask"})},
                       {"clean_up_tokenization_spaces", false},
                       {"bos_token", nullptr},
                       {"eos_token", nullptr},
                       {"pad_token", nullptr},
                       {"unk_token", nullptr}};
  return {{"tokenizer.json", tokenizer.dump(2) + '\n'}, {"tokenizer_config.json", config.dump(2) + '\n'}};
}

}  // namespace megatrain::detail
