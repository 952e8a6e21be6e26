// The model that the user named: its configuration, tokenizer and chat template, and where its weights come from.
#pragma once

#include <filesystem>
#include <memory>

#include "data/row_encoder.h"
#include "io/hub.h"
#include "io/model_files.h"
#include "model/config.h"
#include "parallel/world.h"
#include "train/settings.h"

namespace preftune {

struct ModelSource {
  std::string name;
  std::filesystem::path folder;
  ModelConfig config;
  ModelFiles files;  // As the tuned model will have them.
  std::unique_ptr<RowEncoder> encoder;
  std::unique_ptr<TensorSource> weights;  // Null unless all parts were asked for.
  DType stored_type = DType::kFp32;
};

// Collective. A model that is not in the cache is fetched by one rank.
ModelSource open_model(const World& world, const ModelSettings& settings, ModelParts parts = ModelParts::kAll);

}  // namespace preftune
