// The type in which a run's model is written: the one asked for, else the input model's if that keeps the update, else
// fp32.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "job/run_settings.h"
#include "load/model_source.h"
#include "params/parameters.h"
#include "runtime/runtime.h"

namespace preftune::output {

// The type that the disk must have room for. PEFT keeps adapters in fp32 whatever their base's type.
inline DType widest_save_dtype(const job::RunSettings& settings) { return settings.save_dtype.value_or(DType::kFp32); }

class DtypeChoice {
 public:
  // Collective, as is now(). Keeps a sample of the starting weights, by which the update is measured.
  DtypeChoice(const runtime::Runtime& runtime, const job::RunSettings& settings, const load::ModelSource& source,
              const params::Parameters& parameters);

  // For the master weights as they are now. It is the same on every layout.
  DType now() const;

  // For the note kDtypeOriginNote.
  std::string origin() const;
  // Tells the log of a type that is not the input's, or that may lose the update.
  void announce(DType chosen) const;

 private:
  struct SampledPiece {
    const params::TensorShard* piece;
    Range rows;  // Of the global tensor.
    std::vector<float> start;
  };

  bool is_open() const { return !asked_ && input_ != DType::kFp32; }

  const runtime::Runtime& runtime_;
  const params::Parameters& parameters_;
  std::optional<DType> asked_;
  DType input_;
  std::vector<SampledPiece> samples_;
};

}  // namespace preftune::output
