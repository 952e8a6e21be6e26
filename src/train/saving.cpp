#include "train/saving.h"

#include <algorithm>
#include <exception>
#include <map>
#include <optional>
#include <random>

#include "base/error.h"
#include "io/model_writer.h"
#include "params/staging.h"

namespace preftune {
namespace {

constexpr const char* kValueHeadSection = "value_head";

bool is_of_value_head(const TensorInfo& tensor) { return tensor.name.starts_with(kValueHead); }

class TrainedWeights final : public TensorSource {
 public:
  explicit TrainedWeights(const Checkpoint& checkpoint)
      : model_(checkpoint.section(kWeightsSection)), value_head_(checkpoint.section(kValueHeadSection)) {}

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

int64_t stored_bytes(const Parameters& parameters, const ModelFiles& files, int64_t bytes_of_value) {
  int64_t bytes = 0;
  for (const TensorInfo& tensor : parameters.global_tensors(Role::kTrained))
    bytes += tensor.rows() * tensor.cols() * bytes_of_value;
  for (const auto& [name, text] : files) bytes += std::ssize(text);
  return bytes;
}

// These rows of a global tensor, put together from the ranks that own its pieces.
std::vector<float> assemble(const Runtime& runtime, const Parameters& parameters,
                            const std::vector<const Piece*>& pieces, const TensorInfo& tensor, Range rows) {
  std::vector<float> values(rows.size() * tensor.cols());
  const Tensor host = view_of(values).reshaped(rows.size(), tensor.cols());
  for (const Piece* piece : pieces) {
    const Range some = intersect(piece->box.rows, rows);
    if (some.empty()) continue;
    runtime.device().backend().download(view_of(host, {some.shifted(-rows.begin), piece->box.cols}),
                                        master_of(parameters, *piece).slice_rows(some.shifted(-piece->box.rows.begin)));
  }
  runtime.mesh().copy.wait_for_all();  // The first rank may still be writing.
  runtime.mesh().copy.overlay(values);
  return values;
}

}  // namespace

const char* section_of(const TensorInfo& tensor) {
  return is_of_value_head(tensor) ? kValueHeadSection : kWeightsSection;
}

Tensor master_of(const Parameters& parameters, const Piece& piece) {
  return piece.in(parameters.stretches()[piece.stretch].master);
}

int64_t checkpoint_bytes(const Parameters& parameters, const ModelFiles& files) {
  return stored_bytes(parameters, files, 3 * size_of(DType::kFp32));
}

int64_t model_bytes(const Parameters& parameters, const ModelFiles& files, DType dtype) {
  return stored_bytes(parameters, files, size_of(dtype));
}

std::string agree_on_checkpoint_id(const World& world) {
  std::random_device entropy;
  return world.all().broadcast_text(
      fmt::format("{:08x}{:08x}{:08x}{:08x}", entropy(), entropy(), entropy(), entropy()));
}

void save_checkpoint(const World& world, const std::filesystem::path& folder, const CheckpointState& state,
                     const std::function<void(ShardWriter&)>& fill) {
  const std::string id = agree_on_checkpoint_id(world);
  std::optional<StagingGuard> staging;
  if (world.is_first()) staging.emplace(staging_folder(folder, id));
  std::string entry;
  world.together([&] {
    ShardWriter shard(begin_checkpoint(folder, id), world.rank(), id);
    fill(shard);
    entry = shard.finish();
  });
  const std::vector<std::string> entries = world.all().all_gather_text(entry);
  world.on_first_rank([&] { commit_checkpoint(folder, id, state, entries); });
}

std::unique_ptr<TensorSource> trained_weights(const Checkpoint& checkpoint) {
  return std::make_unique<TrainedWeights>(checkpoint);
}

void read_moments(const Checkpoint& checkpoint, Moments& moments) {
  moments.load(*checkpoint.section(kFirstMomentSection), *checkpoint.section(kSecondMomentSection));
}

void export_model(const Runtime& runtime, const Parameters& parameters, const std::filesystem::path& folder,
                  const ModelFiles& files, DType dtype, const ModelRecord& record) {
  std::vector<TensorInfo> tensors = parameters.global_tensors(Role::kTrained);
  std::erase_if(tensors, is_of_value_head);
  std::ranges::sort(tensors, {}, &TensorInfo::name);  // As a merge does, so that both write the same bytes.
  std::map<std::string, std::vector<const Piece*>> owned;
  for (const Piece& piece : parameters.pieces()) {
    if (piece.owned) owned[piece.tensor.name].push_back(&piece);
  }
  std::optional<ModelWriter> writer;
  runtime.world().on_first_rank([&] { writer.emplace(folder, files, tensors, dtype); });
  // After a failure the first rank still takes its part in the gathering, so that all ranks leave together.
  std::exception_ptr failure;
  if (runtime.mesh().replica.rank() == 0) {
    for (const TensorInfo& tensor : tensors) {
      for (const Range rows : staging_runs({0, tensor.rows()}, tensor.cols())) {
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

}  // namespace preftune
