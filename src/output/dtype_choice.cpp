#include "output/dtype_choice.h"

#include "hf/rounding_loss.h"
#include "merge/merge.h"
#include "output/saving.h"

namespace preftune::output {

DtypeChoice::DtypeChoice(const runtime::Runtime& runtime, const job::RunSettings& settings,
                         const load::ModelSource& source, const params::Parameters& parameters)
    : runtime_(runtime),
      parameters_(parameters),
      asked_(settings.save_dtype),
      input_(source.adapter ? DType::kFp32 : source.stored_type) {
  if (!is_open()) return;
  runtime.world().run_and_agree([&] {
    if (runtime.mesh().replica.rank() != 0) return;
    for (const params::TensorShard& piece : parameters.tensor_shards()) {
      const Range rows = intersect(hf::sampled_rows(piece.tensor), piece.box.rows);
      const Box box{rows, piece.box.cols};
      if (!piece.owned || rows.empty() || box.cols.empty() || piece.tensor.name.starts_with(spec::kValueHead)) continue;
      std::vector<float> start(box.size());
      source.weights->read(piece.tensor, box, view_of(start).reshaped(rows.size(), box.cols.size()));
      samples_.push_back({&piece, rows, std::move(start)});
    }
  });
}

DType DtypeChoice::now() const {
  if (!is_open()) return asked_.value_or(input_);
  hf::RoundingLoss loss{input_};
  for (const auto& [piece, rows, start] : samples_) {
    std::vector<float> trained(start.size());
    runtime_.device().backend().download(
        view_of(trained).reshaped(rows.size(), piece->box.cols.size()),
        master_of(parameters_, *piece).slice_rows(rows.shifted(-piece->box.rows.begin)));
    loss.add(start, trained);
  }
  runtime_.world().all().sum(loss.squares);
  return loss.keeps_update() ? input_ : DType::kFp32;
}

std::string DtypeChoice::origin() const { return std::string(asked_ ? merge::kDtypeWasAsked : name_of(input_)); }

void DtypeChoice::announce(DType chosen) const {
  if (asked_) {
    hf::announce_rounding(chosen);
  } else if (chosen != input_) {
    hf::announce_widening(input_);
  }
}

}  // namespace preftune::output
