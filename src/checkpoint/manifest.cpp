#include "checkpoint/manifest.h"

#include <algorithm>
#include <climits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/percent_encoding.h"
#include "checkpoint/damage.h"
#include "io/digest.h"
#include "io/file.h"
#include "tensor/boxes.h"
#include "text/json_input.h"

namespace preftune::checkpoint {
namespace {

using nlohmann::json;

constexpr const char* kFormat = "preftune-checkpoint";
constexpr size_t kMaxManifestBytes = size_t{1} << 30;  // A piece takes about 30 bytes.
constexpr int64_t kMaxCount = int64_t{1} << 50;  // Of steps, bytes or elements. Sums of many such cannot overflow.

json to_json(const SavedFile& file) { return {{"bytes", file.bytes}, {"sha256", file.sha256}}; }

json to_json(const SavedTensor& tensor) {
  json pieces = json::array();
  for (const auto& [rank, box] : tensor.pieces) {
    pieces.push_back({rank, box.rows.begin, box.rows.end, box.cols.begin, box.cols.end});
  }
  return {{"dtype", name_of(tensor.dtype)}, {"shape", tensor.shape}, {"pieces", std::move(pieces)}};
}

int64_t count_from(const json& value, int64_t most) {
  const int64_t count = text::exact_integer(value);
  if (count < 0 || count > most) throw InputError("{} is not between 0 and {}", count, most);
  return count;
}

int rank_from(const json& value) { return static_cast<int>(count_from(value, INT_MAX)); }

SavedFile file_from(const json& file) { return {count_from(file.at("bytes"), kMaxCount), file.at("sha256")}; }

// A backward range would count against the others, and hide an overlap.
Range range_from(const json& begin, const json& end) {
  const int64_t last = count_from(end, kMaxCount);
  return {count_from(begin, last), last};
}

SavedTensor tensor_from(const json& value) {
  SavedTensor tensor;
  tensor.shape = text::exact_integers(value.at("shape"));
  if (!count_elements(tensor.shape)) throw InputError("no tensor has the shape {}", format_shape(tensor.shape));
  tensor.dtype = dtype_named(value.at("dtype").get<std::string>());
  for (const json& piece : value.at("pieces")) {
    tensor.pieces.push_back(
        {rank_from(piece.at(0)), {range_from(piece.at(1), piece.at(2)), range_from(piece.at(3), piece.at(4))}});
  }
  return tensor;
}

// One line for each note, file and tensor: a job of many ranks has a million pieces.
std::string laid_out(const json& value, const std::string& indent) {
  if (!value.is_structured() || value.empty()) return value.dump();
  const json& first = value.front();
  if (value.is_object() && (value.contains("pieces") || value.contains("bytes")) && !first.is_object()) {
    return value.dump();
  }
  std::string text;
  for (const auto& [key, item] : value.items()) {
    text += fmt::format("{}\n{}  {}{}", text.empty() ? "" : ",", indent,
                        value.is_object() ? json(key).dump() + ": " : "", laid_out(item, indent + "  "));
  }
  return value.is_object() ? fmt::format("{{{}\n{}}}", text, indent) : fmt::format("[{}\n{}]", text, indent);
}

// The first line holds the checksum of all the others.
std::string first_line(std::string_view rest) { return fmt::format("{{ \"sha256\": \"{}\",\n", io::sha256(rest)); }

Manifest manifest_from(const json& root) {
  Manifest manifest;
  manifest.id = root.at("id");
  manifest.step = count_from(root.at("step"), kMaxCount);
  manifest.save_dtype = dtype_named(root.at("save_dtype").get<std::string>());
  root.at("notes").get_to(manifest.notes);
  for (const auto& [name, file] : root.at("model_files").items()) {
    if (name.size() > PATH_MAX) throw InputError("a file's name has over {} bytes", PATH_MAX);
    if (!io::is_inner_path(name)) throw InputError("{:?} lies outside the checkpoint", name);
    manifest.model_files[name] = file_from(file);
  }
  for (const json& shard : root.at("shards")) manifest.shards[rank_from(shard.at("rank"))] = file_from(shard);
  for (const auto& [section, tensors] : root.at("sections").items()) {
    for (const auto& [name, value] : tensors.items()) {
      const SavedTensor& tensor = manifest.sections[section][name] = tensor_from(value);
      if (!std::ranges::all_of(tensor.pieces,
                               [&](const SavedPiece& piece) { return manifest.shards.contains(piece.rank); })) {
        throw InputError("{} has a piece in a shard that is not listed", name);
      }
    }
  }
  return manifest;
}

}  // namespace

void Manifest::add(const std::string& section, const std::string& name, const SavedTensor& tensor) {
  SavedTensor& known = sections[section].try_emplace(name, SavedTensor{tensor.shape}).first->second;
  if (known.pieces.empty()) known.dtype = tensor.dtype;
  if (known.shape != tensor.shape || (!tensor.pieces.empty() && known.dtype != tensor.dtype)) {
    throw Error("internal error: {}/{} was saved both as {} {} and as {} {}", section, name, name_of(known.dtype),
                format_shape(known.shape), name_of(tensor.dtype), format_shape(tensor.shape));
  }
  known.pieces.insert(known.pieces.end(), tensor.pieces.begin(), tensor.pieces.end());
}

std::string Manifest::first_badly_covered() const {
  for (const auto& [section, tensors] : sections) {
    for (const auto& [name, tensor] : tensors) {
      std::vector<Box> boxes(tensor.pieces.size());
      std::ranges::transform(tensor.pieces, boxes.begin(), &SavedPiece::box);
      if (!cover_exactly_once({name, tensor.shape}, boxes))
        return fmt::format("{}/{}", percent_encoded(section), percent_encoded(name));
    }
  }
  return "";
}

std::string manifest_text(const Manifest& manifest) {
  json root = {{"format", kFormat},
               {"format_version", kCheckpointFormatVersion},
               {"id", manifest.id},
               {"step", manifest.step},
               {"save_dtype", name_of(manifest.save_dtype)},
               {"notes", manifest.notes},
               {"model_files", json::object()},
               {"shards", json::array()},
               {"sections", json::object()}};
  for (const auto& [name, file] : manifest.model_files) root["model_files"][name] = to_json(file);
  for (const auto& [rank, file] : manifest.shards) {
    root["shards"].push_back(to_json(file));
    root["shards"].back()["rank"] = rank;
  }
  for (const auto& [section, tensors] : manifest.sections) {
    for (const auto& [name, tensor] : tensors) root["sections"][section][name] = to_json(tensor);
  }
  try {
    const std::string rest = laid_out(root, "").substr(std::size("{\n") - 1) + "\n";
    return first_line(rest) + rest;
  } catch (const json::type_error& failure) {
    throw Error("A checkpoint's names and notes must be UTF-8 ({}).", failure.what());
  }
}

Manifest parse_manifest(const std::string& text, const std::filesystem::path& path) {
  const auto damaged = [&](std::string_view fault) {
    return Damage("{}: is damaged ({}). Restore it, or use another checkpoint.", path.string(), fault);
  };
  if (text.size() > kMaxManifestBytes) throw damaged(fmt::format("it has over {} MiB", kMaxManifestBytes >> 20));
  json root;
  try {
    root = text::parse_model_json(text);
  } catch (const InputError& failure) {
    throw damaged(failure.what());
  }
  if (!root.is_object()) throw damaged("it is not a JSON object");
  if (root.value("format", json()) != json(kFormat)) {
    throw Damage("{}: is not the manifest of a preftune checkpoint. Give a checkpoint-N folder.", path.string());
  }
  // The version is read before all else, since a later format may change all else.
  const json version = root.value("format_version", json());
  if (!version.is_number_unsigned() || version.get<uint64_t>() == 0) throw damaged("it has no format_version");
  if (version.get<uint64_t>() > kCheckpointFormatVersion) {
    throw InputError("{}: has format version {}, and this preftune reads up to version {}. Use a newer preftune.",
                     path.string(), version.dump(), kCheckpointFormatVersion);
  }
  if (!text.starts_with(first_line(std::string_view(text).substr(text.find('\n') + 1)))) {
    throw damaged("its checksum does not match");
  }
  try {
    return manifest_from(root);
  } catch (const json::exception& failure) {
    throw damaged(failure.what());
  } catch (const InputError& failure) {
    throw damaged(failure.what());
  }
}

std::optional<Manifest> intact_manifest(const std::filesystem::path& folder) {
  try {
    return parse_manifest(read_file(folder / kManifestFile), folder / kManifestFile);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::string shard_file_name(int rank) { return fmt::format("rank-{:05}.h5", rank); }

std::string dataset_name(const std::string& section, const std::string& tensor, const Box& box) {
  return fmt::format("/{}/{}[{}:{},{}:{}]", percent_encoded(section), percent_encoded(tensor), box.rows.begin,
                     box.rows.end, box.cols.begin, box.cols.end);
}

}  // namespace preftune::checkpoint
