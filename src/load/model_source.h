// The model that the user named: its configuration, tokenizer, chat template and adapter, and where its weights come
// from.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "data/row_encoder.h"
#include "hf/model_files.h"
#include "hf/model_weights.h"
#include "hf/resolve_model.h"
#include "hf/run_identity.h"
#include "load/settings.h"
#include "load/starting_weights.h"
#include "nn/peft_config.h"
#include "parallel/world.h"
#include "spec/model_spec.h"

namespace preftune::load {

struct ModelSource {
  std::string name;  // Of the base.
  std::filesystem::path folder;
  std::filesystem::path tokenizer_folder;
  std::filesystem::path adapter_folder;  // Empty unless one is loaded.
  std::string stored_config;             // The base's own config.json.
  // These two are as the tuned model will have them. Its head may be untied, and its vocabulary larger.
  spec::ModelSpec config;
  hf::ModelFiles files;
  bool untied = false;
  nn::PeftConfig tuning;
  std::optional<hf::AdapterConfig> adapter;
  std::shared_ptr<hf::AdapterFolder> loaded_adapter;
  hf::RunIdentity adapter_origin;                 // Of the run that trained that adapter, as far as its folder says.
  std::optional<hf::RunIdentity> checkpoint_run;  // If all the weights are read from a checkpoint: that of its run.
  std::unique_ptr<data::RowEncoder> encoder;      // Null if only the configuration was asked for.
  std::string encoder_identity;              // Changes with all that decides the encoder's tokens, but for the time.
  int32_t gained_tokens = 0;                 // The tokenizer's last, which a template or special_tokens has added.
  std::unique_ptr<StartingWeights> weights;  // Null unless all parts were asked for.
  DType stored_type = DType::kFp32;
  std::string
      known_fingerprint;  // Of random weights and of a checkpoint, and of stored ones once fingerprint() has read them.

  // Collective. Of all the base's weights.
  const std::string& fingerprint(const parallel::World& world);
  hf::ModelWeights* stored_weights() const;  // Null for random ones, and for those of a checkpoint.
  const char* quantization() const;          // In the words of a RunIdentity.
  // A separate reference is quantised as this model is, even where only its adapter has asked for that.
  ModelSettings reference_settings(ModelSettings reference) const;

  // For a command that reserves memory before it knows its rows. Throws InputError if there is no such bound.
  data::LengthLimits within_positions(data::LengthLimits limits) const;

  // Throws InputError if the model cannot take texts so long. `key` is the option that allows them.
  void check_length(int64_t tokens, std::string_view key) const;

  // Whether every table with a row for each token is trained, as it must be for the vocabulary to grow.
  bool trains_embeddings() const;
  void resize_vocabulary(int64_t size);
  // If the rows' largest token is one that the tokenizer has and the embedding lacks, makes room for all such.
  void make_room_for(int32_t largest);
};

// Collective. A model that is not in the cache is fetched by one rank. An adapter's folder stands for its base with
// that adapter, as it was trained. ModelParts::kConfig is for planning: it reads config.json alone, and does without an
// absent adapter.
ModelSource open_model(const parallel::World& world, ModelSettings settings,
                       hf::ModelParts parts = hf::ModelParts::kAll);

}  // namespace preftune::load
