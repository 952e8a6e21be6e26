// Jobs for the planner that need no weights and no data.
#pragma once

#include <string>
#include <vector>

#include "app/read_settings.h"
#include "base/files.h"
#include "cli/command_line.h"
#include "hf/model_config.h"
#include "plan/planned_job.h"

namespace preftune::plan {

// Of a real model's proportions, with few layers.
inline load::ModelSource source_of(const std::string& family) {
  const std::string path = PREFTUNE_SOURCE_DIR "/tests/conformance/models/" + family + "/config.json";
  load::ModelSource source{.config = hf::parse_model_config(read_file(path), path), .stored_type = DType::kBf16};
  spec::ModelSpec& config = source.config;
  config.hidden = 4096;
  config.vocabulary = 128256;
  spec::LayerSpec layer = config.layers.back();
  auto* experts = std::get_if<spec::MoeSpec>(&layer.ffn);
  (experts != nullptr ? experts->expert : layer.mlp()).inner = 14336;
  layer.attention().heads = 32;
  layer.attention().kv_heads = layer.attention().fused_qkv.empty() ? 8 : 32;
  layer.attention().head_size = 128;
  config.layers.assign(6, layer);
  source.tuning.training = true;
  return source;
}

inline PlannedJob job_of(const load::ModelSource& source, std::vector<std::string> flags, int64_t batch_size) {
  flags.emplace_back("--model_name_or_path=unused");
  const job::TrainSettings settings = app::train_settings(cli::CommandLine(cli::kPlan, flags).options());
  return {settings.job, Training::of(settings), DType::kBf16,
          Workload::at_most(settings.job, batch_size).with_samples(settings.job, source), load::Blueprint(source)};
}

}  // namespace preftune::plan
