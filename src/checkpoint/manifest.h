// A checkpoint's manifest.json: its files with their checksums, and where each box of each tensor lies.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tensor/tensor_source.h"

namespace preftune::checkpoint {

inline constexpr int kCheckpointFormatVersion = 1;
inline constexpr const char* kManifestFile = "manifest.json";
inline constexpr const char* kModelFilesFolder = "model";

struct SavedFile {
  int64_t bytes = 0;
  std::string sha256;
};

struct SavedPiece {
  int rank = 0;
  Box box;
};

struct SavedTensor {
  std::vector<int64_t> shape;
  DType dtype = DType::kFp32;
  std::vector<SavedPiece> pieces;  // None is empty.
};

using Section = std::map<std::string, SavedTensor>;

// A shard's entry is a manifest too: that of a checkpoint with this shard alone.
struct Manifest {
  std::string id;
  int64_t step = 0;
  DType save_dtype = DType::kFp32;
  std::map<std::string, std::string> notes;
  std::map<std::string, SavedFile> model_files;
  std::map<int, SavedFile> shards;  // By rank.
  std::map<std::string, Section> sections;

  // Throws Error if the tensor is already there with another shape or type.
  void add(const std::string& section, const std::string& name, const SavedTensor& tensor);

  // "section/name" of the first tensor that its pieces do not cover exactly once. Empty if there is none.
  std::string first_badly_covered() const;
};

std::string manifest_text(const Manifest& manifest);

// Checks the version and the checksum. Throws InputError, which names `path`.
Manifest parse_manifest(const std::string& text, const std::filesystem::path& path);
// The manifest of the checkpoint in `folder`. Nothing if it is missing, damaged or of a newer format.
std::optional<Manifest> intact_manifest(const std::filesystem::path& folder);

std::string shard_file_name(int rank);
std::string dataset_name(const std::string& section, const std::string& tensor, const Box& box);

}  // namespace preftune::checkpoint
