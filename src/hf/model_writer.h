// Streams a model into a Hugging Face folder, or an adapter into a PEFT folder. Nothing appears there, and no earlier
// model is touched, until finish().
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "hf/expert_fuser.h"
#include "hf/model_files.h"
#include "hf/model_record.h"
#include "hf/model_weights.h"
#include "io/file.h"
#include "tensor/tensor_source.h"

namespace preftune::hf {

// The small files in which a model written from `files` would differ from the recorded one: changed, added or left
// out. adapter_config.json does not count, since it is made from the settings and holds the base's path.
std::vector<std::string> outdated_files(const ModelRecord& record, const ModelFiles& files);

class ModelWriter {
 public:
  static constexpr int64_t kShardBytes = 5'000'000'000;

  // config.json is written with `dtype` as its type. A tensor larger than `shard_bytes` gets a shard of its own.
  // If `files` holds kAdapterConfigFile, the tensors are an adapter's: they go into one file, under PEFT's names, and
  // config.json is left out, since transformers would look for a model's weights beside it. A model's tensors go
  // under their published names, and finish() adds those that `base` passes through. `tensors` are in the order that
  // in_writing_order() gives.
  ModelWriter(const std::filesystem::path& folder, const ModelFiles& files, const std::vector<TensorInfo>& tensors,
              DType dtype, ModelWeights* base = nullptr, int64_t shard_bytes = kShardBytes);

  int64_t bytes_of_weights() const;  // With those that are passed through.

  // The next whole rows of the current tensor, in any floating-point type. Throws Error if a value is not finite in
  // the model's type.
  void append(const Tensor& rows);

  // Publishes the model with its card and `record`, to which it adds the type and the files. An earlier model is
  // removed only if it is ours, and either the new one has all its files or a merge can make it again. Otherwise it is
  // set aside whole. So is any other file that a loader would take for part of the new one.
  void finish(ModelRecord record = {});

 private:
  // A hidden folder inside the model's, which goes away with the writer.
  class Staging {
   public:
    explicit Staging(const std::filesystem::path& folder);
    Staging(const Staging&) = delete;
    Staging& operator=(const Staging&) = delete;
    ~Staging();

    const std::filesystem::path& path() const { return path_; }

   private:
    std::filesystem::path path_;
    bool made_parent_;
  };

  std::string shard_name(size_t shard) const;
  std::string index_text() const;
  void open_next_shard();
  void write(const Tensor& rows, bool must_be_finite);  // As append(), for the tensors as they are written.
  void check_is_finite(const Tensor& values) const;
  void clear_the_way(const ModelRecord& record) const;

  std::filesystem::path folder_;
  bool is_adapter_;
  ModelWeights* base_;
  std::vector<TensorInfo> passed_;  // As `base_` names them.
  ExpertFuser fuser_;
  std::vector<TensorInfo> tensors_;  // As they are written, ending with `passed_`.
  DType dtype_;
  std::vector<Range> shards_;  // Of `tensors_`.
  Staging staging_;
  std::vector<std::string> staged_;  // The files, in the order in which they are published.
  std::optional<io::File> file_;
  size_t shards_opened_ = 0;
  int64_t offset_ = 0;  // In `file_`.
  int64_t tensor_ = 0;
  int64_t row_ = 0;
};

}  // namespace preftune::hf
