#include <algorithm>

#include "base/error.h"
#include "checkpoint/manifest.h"
#include "fuzz/targets.h"
#include "io/digest.h"

namespace preftune::fuzz {
namespace {

bool stays_inside(const std::filesystem::path& name) {
  return name.is_relative() && std::ranges::none_of(name, [](const auto& component) { return component == ".."; });
}

// No mutation would get past the checksum, so a first line is replaced by the right one.
std::string with_checksum(std::string_view input) {
  const size_t line_end = input.find('\n');
  if (line_end == std::string_view::npos) return std::string(input);
  const std::string_view rest = input.substr(line_end + 1);
  return fmt::format("{{ \"sha256\": \"{}\",\n{}", io::sha256(rest), rest);
}

}  // namespace

void run_manifest(std::string_view input) {
  const checkpoint::Manifest manifest = checkpoint::parse_manifest(with_checksum(input), checkpoint::kManifestFile);
  for (const auto& [name, file] : manifest.model_files) require(stays_inside(name), "a file lies in the checkpoint");
  if (const std::string name = manifest.first_badly_covered(); !name.empty()) {
    throw InputError("{} is not covered exactly once", name);
  }
  for (const auto& [section, tensors] : manifest.sections) {
    for (const auto& [name, tensor] : tensors) {
      for (const checkpoint::SavedPiece& piece : tensor.pieces) {
        require(piece.box.size() >= 0, "a piece has a size");
        require(std::ranges::count(checkpoint::dataset_name(section, name, piece.box), '/') == 2,
                "a piece lies in its section");
      }
    }
  }
  const std::string text = checkpoint::manifest_text(manifest);
  try {
    require(checkpoint::manifest_text(checkpoint::parse_manifest(text, checkpoint::kManifestFile)) == text,
            "a manifest is read as it was written");
  } catch (const InputError& refusal) {
    throw Error("a written manifest is refused: {}", refusal.what());
  }
}

}  // namespace preftune::fuzz
