// Gemma 4 as it is published: with a vision tower, and in the small models an audio tower.
#include "hf/llama_parts.h"

namespace preftune::hf::families {

Family gemma4_text();

Family gemma4() {
  Family family = gemma4_text();
  family.language_model_class = "Gemma4ForConditionalGeneration";
  family.classifier_class = "Gemma4ForSequenceClassification";
  family.defaults = R"({"tie_word_embeddings": true})";
  family.describe = [](const ConfigFields& config) { return read_text_part(config, "gemma4_text"); };
  family.names = {.embedding = "model.language_model.embed_tokens",
                  .blocks = "model.language_model.layers.",
                  .final_norm = "model.language_model.norm",
                  .per_layer_embedding = "model.language_model.embed_tokens_per_layer",
                  .per_layer_projection = "model.language_model.per_layer_model_projection",
                  .per_layer_norm = "model.language_model.per_layer_projection_norm"};
  family.weights.pass_through = {"model.vision_tower.", "model.embed_vision.", "model.audio_tower.",
                                 "model.embed_audio."};
  return family;
}

}  // namespace preftune::hf::families
