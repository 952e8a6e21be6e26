#include "train/saving.h"

#include <optional>
#include <random>

#include "base/error.h"
#include "io/model_writer.h"

namespace preftune {
namespace {

std::string new_checkpoint_id() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", entropy(), entropy(), entropy(), entropy());
}

// These rows of a global tensor, put together from the ranks of a tensor group that own them.
std::vector<float> assemble(const Runtime& runtime, const Parameter& parameter, const Tensor& matrix,
                            const TensorInfo& tensor, Range rows) {
  std::vector<float> values(rows.size() * tensor.cols());
  const Tensor host = view_of(values).reshaped(rows.size(), tensor.cols());
  for (const Slice& slice : parameter.placement.slices) {
    const Slice piece = restrict_rows(slice, rows);
    if (slice.tensor != tensor || !slice.owned || piece.global.size() == 0) continue;
    runtime.device().backend().download(view_of(host, {piece.global.rows.shifted(-rows.begin), piece.global.cols}),
                                        view_of(matrix, piece.local));
  }
  runtime.mesh().tensor.host().wait_for_all();  // The first rank may still be writing.
  runtime.mesh().tensor.host().overlay(values);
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

void write_flat_array(ShardWriter& shard, const std::string& section, const Tensor& flat, const Parameters& parameters,
                      const Runtime& runtime) {
  const Axis& data = runtime.mesh().data;
  for (const Parameter& parameter : parameters.trained()) {
    for (const Slice& slice : parameter.placement.slices) {
      const Range mine = split(slice.global.rows.size(), data.size(), data.rank()).shifted(slice.global.rows.begin);
      for (const Range rows : staging_runs(mine, slice.global.cols.size())) {
        const Slice piece = restrict_rows(slice, rows);
        if (!piece.owned || piece.global.size() == 0) continue;
        const Tensor local = view_of(parameter.in(flat), piece.local);
        const std::vector<float> values = runtime.device().download(local);
        shard.write(section, piece.tensor, piece.global, view_of(values).reshaped(local.rows, local.cols));
      }
    }
  }
}

void export_model(const Runtime& runtime, const Parameters& parameters, const std::filesystem::path& folder,
                  const ModelFiles& files, DType dtype) {
  std::optional<ModelWriter> writer;
  runtime.world().on_first_rank(
      [&] { writer.emplace(folder, files, parameters.global_tensors(Role::kTrained), dtype); });
  if (runtime.mesh().data.rank() == 0) {
    for (const Parameter& parameter : parameters.trained()) {
      for (const TensorInfo& tensor : parameter.placement.tensors()) {
        for (const Range rows : staging_runs({0, tensor.rows()}, tensor.cols())) {
          const std::vector<float> values =
              assemble(runtime, parameter, parameter.in(parameters.master()), tensor, rows);
          if (writer) writer->append(view_of(values).reshaped(rows.size(), tensor.cols()));
        }
      }
    }
  }
  runtime.world().on_first_rank([&] { writer->finish(); });
}

}  // namespace preftune
