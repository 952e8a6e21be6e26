#include "output/saving.h"

#include <algorithm>
#include <exception>
#include <map>
#include <optional>
#include <random>

#include "base/error.h"
#include "hf/model_config.h"
#include "hf/model_writer.h"
#include "params/staging.h"

namespace preftune::output {
namespace {

constexpr const char* kValueHeadSection = "value_head";

bool is_of_value_head(const TensorInfo& tensor) { return tensor.name.starts_with(spec::kValueHead); }

class TrainedWeights final : public TensorSource {
 public:
  explicit TrainedWeights(const checkpoint::Checkpoint& checkpoint)
      : model_(checkpoint.section(checkpoint::kWeightsSection)), value_head_(checkpoint.section(kValueHeadSection)) {}

  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override {
    (is_of_value_head(tensor) ? value_head_ : model_)->read(tensor, box, to);
  }

 private:
  std::unique_ptr<TensorSource> model_;
  std::unique_ptr<TensorSource> value_head_;
};

// A commit leaves none, so this removes only what a failure has left.
class StagingGuard {
 public:
  explicit StagingGuard(std::filesystem::path folder) : folder_(std::move(folder)) {}
  StagingGuard(const StagingGuard&) = delete;
  StagingGuard& operator=(const StagingGuard&) = delete;
  ~StagingGuard() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

 private:
  std::filesystem::path folder_;
};

int64_t stored_bytes(const params::Parameters& parameters, const hf::ModelFiles& files, int64_t bytes_of_value) {
  int64_t bytes = 0;
  for (const TensorInfo& tensor : parameters.global_tensors(params::Role::kTrained))
    bytes += tensor.rows() * tensor.cols() * bytes_of_value;
  for (const auto& [name, text] : files) bytes += std::ssize(text);
  return bytes;
}

// These rows of a global tensor, put together from the ranks that own its pieces.
std::vector<float> assemble(const runtime::Runtime& runtime, const params::Parameters& parameters,
                            const std::vector<const params::TensorShard*>& pieces, const TensorInfo& tensor,
                            Range rows) {
  std::vector<float> values(rows.size() * tensor.cols());
  const Tensor host = view_of(values).reshaped(rows.size(), tensor.cols());
  for (const params::TensorShard* piece : pieces) {
    const Range some = intersect(piece->box.rows, rows);
    if (some.empty()) continue;
    runtime.device().backend().download(view_of(host, {some.shifted(-rows.begin), piece->box.cols}),
                                        master_of(parameters, *piece).slice_rows(some.shifted(-piece->box.rows.begin)));
  }
  runtime.mesh().model_parallel.wait_for_all();  // The first rank may still be writing.
  runtime.mesh().model_parallel.gather_disjoint(values);
  return values;
}

}  // namespace

const char* section_of(const TensorInfo& tensor) {
  return is_of_value_head(tensor) ? kValueHeadSection : checkpoint::kWeightsSection;
}

Tensor master_of(const params::Parameters& parameters, const params::TensorShard& piece) {
  return piece.in(parameters.optimizer_shards()[piece.shard].master);
}

int64_t checkpoint_bytes(const params::Parameters& parameters, const hf::ModelFiles& files, bool only_model) {
  return stored_bytes(parameters, files, (only_model ? 1 : 3) * size_of(DType::kFp32));
}

int64_t model_bytes(const params::Parameters& parameters, const load::ModelSource& source, DType dtype) {
  int64_t bytes = stored_bytes(parameters, source.files, size_of(dtype));
  if (source.adapter || source.stored_weights() == nullptr) return bytes;
  for (const TensorInfo& tensor : source.stored_weights()->pass_through())
    bytes += tensor.rows() * tensor.cols() * size_of(dtype);
  return bytes;
}

std::string agree_on_checkpoint_id(const parallel::World& world) {
  std::random_device entropy;
  return world.all().broadcast_text(
      fmt::format("{:08x}{:08x}{:08x}{:08x}", entropy(), entropy(), entropy(), entropy()));
}

void save_checkpoint(const parallel::World& world, const std::filesystem::path& folder,
                     const checkpoint::CheckpointState& state,
                     const std::function<void(checkpoint::ShardWriter&)>& fill) {
  const std::string id = agree_on_checkpoint_id(world);
  std::optional<StagingGuard> staging;
  if (world.is_first()) staging.emplace(checkpoint::staging_folder(folder, id));
  std::string entry;
  world.run_and_agree([&] {
    checkpoint::ShardWriter shard(checkpoint::begin_checkpoint(folder, id), world.rank(), id);
    fill(shard);
    entry = shard.finish();
  });
  const std::vector<std::string> entries = world.all().all_gather_text(entry);
  world.on_first_rank([&] { checkpoint::commit_checkpoint(folder, id, state, entries); });
}

std::unique_ptr<TensorSource> trained_weights(const checkpoint::Checkpoint& checkpoint) {
  return std::make_unique<TrainedWeights>(checkpoint);
}

bool has_moments(const checkpoint::Checkpoint& checkpoint) { return !checkpoint.tensors(kFirstMomentSection).empty(); }

void read_moments(const checkpoint::Checkpoint& checkpoint, optim::Moments& moments) {
  moments.load(*checkpoint.section(kFirstMomentSection), *checkpoint.section(kSecondMomentSection));
}

void export_model(const runtime::Runtime& runtime, const params::Parameters& parameters,
                  const std::filesystem::path& folder, const load::ModelSource& source, DType dtype,
                  const hf::ModelRecord& record) {
  std::vector<TensorInfo> tensors = parameters.global_tensors(params::Role::kTrained);
  std::erase_if(tensors, is_of_value_head);
  std::ranges::sort(tensors, {}, &TensorInfo::name);  // As a merge does, so that both write the same bytes.
  tensors = hf::in_writing_order(std::move(tensors), hf::weight_map_in(source.files));
  std::map<std::string, std::vector<const params::TensorShard*>> owned;
  for (const params::TensorShard& piece : parameters.tensor_shards()) {
    if (piece.owned) owned[piece.tensor.name].push_back(&piece);
  }
  std::optional<hf::ModelWriter> writer;
  runtime.world().on_first_rank([&] { writer.emplace(folder, source.files, tensors, dtype, source.stored_weights()); });
  // After a failure the first rank still takes its part in the gathering, so that all ranks leave together.
  std::exception_ptr failure;
  if (runtime.mesh().replica.rank() == 0) {
    for (const TensorInfo& tensor : tensors) {
      for (const Range rows : params::staging_runs({0, tensor.rows()}, tensor.cols())) {
        const std::vector<float> values = assemble(runtime, parameters, owned[tensor.name], tensor, rows);
        try {
          if (writer && !failure) writer->append(view_of(values).reshaped(rows.size(), tensor.cols()));
        } catch (const Error&) {
          failure = std::current_exception();
        }
      }
    }
  }
  runtime.world().on_first_rank([&] {
    if (failure) std::rethrow_exception(failure);
    writer->finish(record);
  });
}

}  // namespace preftune::output
