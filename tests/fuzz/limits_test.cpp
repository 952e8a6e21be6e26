// The limits on weights and manifests that lie beyond the size of a fuzzer's input.
#include <gtest/gtest.h>

#include "fuzz/targets.h"
#include "hf/model_files.h"
#include "hf/model_weights.h"
#include "support/errors.h"
#include "support/scratch_folder.h"
#include "text/jinja/strings.h"

namespace preftune::fuzz {
namespace {

namespace fs = std::filesystem;
using text::jinja::repeat;
using namespace std::string_literals;

const fs::path kFixtures = PREFTUNE_SOURCE_DIR "/tests/hf/weights";

std::string one_tensor(const std::string& name) {
  return "{\"" + name + R"(": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}})";
}

TEST(Limits, DeepJsonIsRefused) {
  const std::string deep = repeat("[", 200'000) + repeat("]", 200'000);
  const auto too_deep = RefusesWith("nested more than 64 deep");
  EXPECT_THAT([&] { run_manifest("{\n\"format\": " + deep + "}"); }, too_deep);
  EXPECT_THAT([&] { run_safetensors("{\"a\": " + deep + "}"); }, too_deep);
  EXPECT_THAT([&] { run_safetensors(one_tensor("a") + "\n---\n" + deep + "\n---\n0123"); }, too_deep);
  const ScratchFolder model;
  model.write(hf::kConfigFile, "{\"a\": " + deep + "}");
  EXPECT_THAT([&] { hf::read_model_files(model.path()); }, too_deep);
  EXPECT_NO_THROW(run_safetensors(one_tensor("\\\"" + deep) + "\n---\n\n---\n0123"));
}

TEST(Limits, AnyNumberOfWrappersIsRemoved) {
  EXPECT_NO_THROW(run_safetensors(one_tensor(repeat("module.", 200'000) + "a") + "\n---\n\n---\n0123"));
}

TEST(Limits, AHugeIndexIsRefusedUnread) {
  const ScratchFolder folder;
  fs::resize_file(folder.write(hf::kWeightsIndexFile, "{"), int64_t{1} << 30);
  EXPECT_THAT([&] { const hf::ModelWeights weights(folder.path()); },
              RefusesWith(hf::kWeightsIndexFile, "limit", "256"));
}

TEST(Limits, AnIndexCannotNameAFileOutsideItsFolder) {
  for (const char* shard : {"../shard", "/shard", "a/../../shard", "..", ".", "", "shard\\u0000"}) {
    const std::string index = fmt::format(R"({{"weight_map": {{"a": "{}"}}}})", shard);
    EXPECT_THAT([&] { run_safetensors(one_tensor("a") + "\n---\n" + index + "\n---\n0123"); },
                RefusesWith("beside their index"));
  }
}

TEST(Limits, ShardsMayBeLinksAsInTheHubCache) {
  const ScratchFolder cache;
  fs::create_directories(cache.path() / "blobs");
  fs::create_directories(cache.path() / "snapshot");
  fs::copy(kFixtures / "zip.bin", cache.path() / "blobs/1");
  cache.write("blobs/2", R"({"weight_map": {"grid": "shard.bin"}})");
  fs::create_symlink("../blobs/1", cache.path() / "snapshot/shard.bin");
  fs::create_symlink("../blobs/2", cache.path() / "snapshot/pytorch_model.bin.index.json");
  EXPECT_TRUE(hf::ModelWeights(cache.path() / "snapshot").has("grid"));
}

TEST(Limits, AManifestCannotNameAFileOutsideItsFolder) {
  const std::string manifest = read_file(PREFTUNE_SOURCE_DIR "/tests/checkpoint/format-1/manifest.json");
  const auto naming = [&](const std::string& name) {
    return [input = text::jinja::replace(manifest, "config.json", name, 1)] { run_manifest(input); };
  };
  for (const char* name : {"../a", "/a", "a/../../b", "a//b", "", "a\\u0000"}) {
    EXPECT_THAT(naming(name), RefusesWith("outside the checkpoint"));
  }
  EXPECT_THAT(naming(repeat("a/", 200'000) + "b"), RefusesWith("name has over 4096 bytes"));
}

// A legacy file up to its fourth pickle, the dictionary.
const std::string kLegacyStart =
    "\x80\x02\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19.\x80\x02N.\x80\x02N.\x80\x02";

TEST(Limits, AnEndlessPickleIsRefused) {
  EXPECT_THAT([&] { run_torch(kLegacyStart + repeat("(", 4'000'001)); }, RefusesWith("over 4000000 steps"));
  EXPECT_THAT([&] { run_torch(kLegacyStart + "X\xFF\xFF\xFF\x7F"); }, RefusesWith("over 4096 bytes"));
  // None is remembered, and then recalled as each key and each value.
  EXPECT_THAT([&] { run_torch(kLegacyStart + "Nq1}(" + repeat("h1h1", 200'001) + "u."); },
              RefusesWith("more than 200000 tensors"));
}

TEST(Limits, AnEndlessZipDirectoryIsRefused) {
  std::string archive = read_file(kFixtures / "zip64.bin");
  constexpr size_t kMembersField = 32;
  archive.replace(archive.rfind("PK\6\6") + kMembersField, 4, "\0\0\0\1"s);
  EXPECT_THAT([&] { run_torch(archive); }, RefusesWith("over 1000000 members"));
}

}  // namespace
}  // namespace preftune::fuzz
