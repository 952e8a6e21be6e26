// What Qwen's recent families share.
#pragma once

#include "hf/family.h"

namespace preftune::hf {

// Qwen3.5's and Qwen3-Next's decoder, with dense MLPs: gated delta nets, and in every few layers gated attention.
spec::ModelSpec read_qwen_hybrid(const ConfigFields& config);

// Puts experts in place of the MLPs, but for the layers that mlp_only_layers and decoder_sparse_step leave dense.
void read_sparse_layers(const ConfigFields& config, spec::ModelSpec& model, bool normalises);
// Puts them in place of every MLP.
void read_all_sparse(const ConfigFields& config, spec::ModelSpec& model);
// Gives each layer of experts a shared one.
void read_shared_experts(const ConfigFields& config, spec::ModelSpec& model);

// For a family whose experts transformers fuses.
WeightMap qwen_experts_map(WeightMap::WrittenFused written);

// That of transformers' Qwen3_5Tokenizer.
inline constexpr const char* kQwenWordPattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

// Qwen3.5 by itself. It may be the text part of a folder with a vision tower.
Family as_qwen_text_model(Family family);
// Qwen3.5 with its vision tower, as it is published.
Family with_qwen_vision_tower(Family family);

}  // namespace preftune::hf
