#include "train/saving.h"

#include <map>
#include <optional>
#include <random>

#include "base/error.h"
#include "io/model_writer.h"

namespace preftune {
namespace {

constexpr const char* kValueHeadSection = "value_head";
constexpr const char* kFirstMomentSection = "first_moment";
constexpr const char* kSecondMomentSection = "second_moment";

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

Tensor master_of(const Parameters& parameters, const Piece& piece) {
  return piece.in(parameters.stretches()[piece.stretch].master);
}

std::string new_checkpoint_id() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", entropy(), entropy(), entropy(), entropy());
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

void save_checkpoint(const World& world, const std::filesystem::path& folder, const CheckpointState& state,
                     const std::function<void(ShardWriter&)>& fill) {
  const std::string id = world.all().broadcast_text(new_checkpoint_id());
  world.on_first_rank([&] { begin_checkpoint(folder); });
  std::string entry;
  world.together([&] {
    ShardWriter shard(staging_folder(folder), world.rank(), id);
    fill(shard);
    entry = shard.finish();
  });
  const std::vector<std::string> entries = world.all().all_gather_text(entry);
  world.on_first_rank([&] { commit_checkpoint(folder, id, state, entries); });
}

void write_learner(ShardWriter& shard, const Learner& learner, const Runtime& runtime) {
  const Axis& replica = runtime.mesh().replica;
  const Parameters& parameters = learner.model.parameters;
  const Moments& moments = learner.optimizer.moments();
  for (const Piece& piece : parameters.pieces()) {
    const Range mine = split(piece.box.rows.size(), replica.size(), replica.rank());
    if (!piece.owned || mine.empty()) continue;
    for (const Range rows : staging_runs(mine, piece.box.cols.size())) {
      const Box box{rows.shifted(piece.box.rows.begin), piece.box.cols};
      const auto write = [&](const char* section, const std::vector<float>& values) {
        shard.write(section, piece.tensor, box, view_of(values).reshaped(rows.size(), box.cols.size()));
      };
      write(is_of_value_head(piece.tensor) ? kValueHeadSection : kWeightsSection,
            runtime.device().download(master_of(parameters, piece).slice_rows(rows)));
      write(kFirstMomentSection, moments.read(Moment::kFirst, piece, rows));
      write(kSecondMomentSection, moments.read(Moment::kSecond, piece, rows));
    }
  }
}

std::unique_ptr<TensorSource> trained_weights(const Checkpoint& checkpoint) {
  return std::make_unique<TrainedWeights>(checkpoint);
}

void read_moments(const Checkpoint& checkpoint, Moments& moments) {
  moments.load(*checkpoint.section(kFirstMomentSection), *checkpoint.section(kSecondMomentSection));
}

void export_model(const Runtime& runtime, const Parameters& parameters, const std::filesystem::path& folder,
                  const ModelFiles& files, DType dtype) {
  std::vector<TensorInfo> tensors = parameters.global_tensors(Role::kTrained);
  std::erase_if(tensors, is_of_value_head);
  std::map<std::string, std::vector<const Piece*>> owned;
  for (const Piece& piece : parameters.pieces()) {
    if (piece.owned) owned[piece.tensor.name].push_back(&piece);
  }
  std::optional<ModelWriter> writer;
  runtime.world().on_first_rank([&] { writer.emplace(folder, files, tensors, dtype); });
  if (runtime.mesh().replica.rank() == 0) {
    for (const TensorInfo& tensor : tensors) {
      for (const Range rows : staging_runs({0, tensor.rows()}, tensor.cols())) {
        const std::vector<float> values = assemble(runtime, parameters, owned[tensor.name], tensor, rows);
        if (writer) writer->append(view_of(values).reshaped(rows.size(), tensor.cols()));
      }
    }
  }
  runtime.world().on_first_rank([&] { writer->finish(); });
}

}  // namespace preftune
