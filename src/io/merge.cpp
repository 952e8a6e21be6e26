#include "io/merge.h"

#include "base/error.h"
#include "base/log.h"
#include "io/boxes.h"
#include "io/manifest.h"
#include "io/model_writer.h"

namespace preftune {

void merge_checkpoint(const Checkpoint& checkpoint, const std::filesystem::path& out, DType dtype) {
  const std::vector<TensorInfo> tensors = checkpoint.tensors(kWeightsSection);
  if (tensors.empty() || !checkpoint.state().model_files.contains(kConfigFile)) {
    throw InputError("{}: holds no model. Merge another checkpoint.", checkpoint.folder().string());
  }
  if (std::filesystem::exists(out) && !std::filesystem::is_directory(out)) {
    throw InputError("{}: is a file. Give a folder for the merged model.", out.string());
  }
  for (const auto& own : {checkpoint.folder(), checkpoint.folder() / kModelFilesFolder}) {
    if (std::filesystem::exists(out) && std::filesystem::equivalent(out, own)) {
      throw InputError("{}: belongs to the checkpoint. Give another folder for the merged model.", out.string());
    }
  }
  int64_t total = 0;
  for (const TensorInfo& tensor : tensors) total += whole(tensor).size() * size_of(dtype);

  const std::unique_ptr<TensorSource> weights = checkpoint.section(kWeightsSection);
  ModelWriter writer(out, checkpoint.state().model_files, tensors, dtype);
  Progress progress("merging", total);
  int64_t done = 0;
  for (const TensorInfo& tensor : tensors) {
    for_each_band(whole(tensor), dtype, [&](const Box& band, const Tensor& values) {
      weights->read(tensor, band, values);
      writer.append(values);
      done += values.bytes();
      progress.update(done, fmt::format("{} of {}", format_bytes(done), format_bytes(total)));
    });
  }
  writer.finish();
}

}  // namespace preftune
