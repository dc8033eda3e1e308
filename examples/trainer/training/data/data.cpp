#include "training/data/data.hpp"

#include <algorithm>
#include <filesystem>

#include "megatrain/io/data/token_format.hpp"

namespace command {
namespace {

bool is_read_as_bytes(const std::filesystem::path& file) {
  return megatrain::data_format(file) == megatrain::DataFormat::text;
}

}  // namespace

Data::Data(const DataSource& source)
    : byte_level_(!source.files.empty() && std::ranges::all_of(source.files, is_read_as_bytes)),
      has_old_fingerprint_(source.has_old_fingerprint),
      image_loader_(source.image_processor) {}

std::uint64_t Data::fingerprint() const {
  if (fingerprint_) return *fingerprint_;
  fingerprint_ = has_old_fingerprint_ ? sampled_fingerprint() : whole_fingerprint();
  if (has_images()) fingerprint_ = megatrain::Random(*fingerprint_).fork(image_loader_.processor()).bits(0);
  return *fingerprint_;
}

double Data::epochs(Index steps) const {
  const Index rows = summary().rows;
  const Index batch_size = options().batch_size;
  // With whole epochs, each epoch ends in a batch of the rows that are left. Otherwise all batches are full.
  const Index batches = (steps + steps_per_batch() - 1) / steps_per_batch();
  const Index batches_per_epoch = (rows + batch_size - 1) / batch_size;
  const Index finished_epochs = options().whole_epochs ? batches / batches_per_epoch : 0;
  const Index full_batches = batches - finished_epochs * batches_per_epoch;
  const double rows_in_full_batches = static_cast<double>(full_batches) * static_cast<double>(batch_size);
  return static_cast<double>(finished_epochs) + rows_in_full_batches / static_cast<double>(rows);
}

Tally Data::tally(Engine& /*engine*/, const BatchLoop& /*loop*/) const {
  throw megatrain::InvalidArgument("this objective is evaluated only within a run");
}

}  // namespace command
