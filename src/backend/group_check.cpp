#include "backend/group_check.h"

#include <memory>
#include <vector>

#include "base/error.h"

namespace preftune::inline backend {
namespace {

// Small whole numbers, so that their sums are exact in any order.
float value_of(int64_t member, int64_t index) { return static_cast<float>((member + 3 * index) % 61 + 1); }

std::shared_ptr<void> memory_for_test(Backend& backend, int64_t values) {
  const int64_t bytes = values * size_of(DType::kFp32);
  void* memory = backend.allocate(bytes);
  if (memory == nullptr) {
    throw Error("{} has no memory left for testing collectives. Is another process using it?", backend.info().name);
  }
  return {memory, [&backend, bytes](void* taken) { backend.release(taken, bytes); }};
}

[[noreturn]] void fail_test(const char* collective, const Backend& backend, int size, std::string_view remedy) {
  throw Error("{} among {} ranks gave a wrong result in a test, on {}. {}", collective, size, backend.info().name,
              remedy);
}

}  // namespace

void warm_up_collectives(Group& group, Backend& backend, int rank, int size, int64_t bytes) {
  const int64_t count = bytes / size_of(DType::kFp32) / size;
  const std::shared_ptr<void> memory = memory_for_test(backend, size * count);
  const Tensor all = Tensor::dense(memory.get(), DType::kFp32, size, count);
  const Tensor mine = all.slice_rows({rank, rank + 1});
  backend.run(op::Zero{all});
  group.all_gather(all, mine);
  group.all_reduce(all);
  group.start_reduce_scatter(mine, all);
  group.finish_all();
  backend.synchronize();
}

void check_collectives(Group& group, Backend& backend, int rank, int size, int64_t count, std::string_view remedy) {
  const std::shared_ptr<void> memory = memory_for_test(backend, (size + 1) * count);
  const Tensor both = Tensor::dense(memory.get(), DType::kFp32, size + 1, count);
  const Tensor all = both.slice_rows({0, size});
  const Tensor mine = both.slice_rows({size, size + 1});

  std::vector<float> gathered(all.size());
  std::vector<float> sums(count);
  for (int64_t i = 0; i < all.size(); ++i) sums[i % count] += gathered[i] = value_of(i / count, i % count);
  std::vector<float> own(gathered.begin() + rank * count, gathered.begin() + (rank + 1) * count);
  const auto expect = [&](const char* collective, const Tensor& result, const std::vector<float>& wanted) {
    std::vector<float> got(wanted.size());
    backend.download(view_of(got), result.flat());
    if (got != wanted) fail_test(collective, backend, size, remedy);
  };

  backend.upload(mine, view_of(own));
  group.all_gather(all, mine);
  expect("an all-gather", all, gathered);
  group.all_reduce(mine);
  expect("an all-reduce", mine, sums);
  const Tensor part = all.slice_rows({rank, rank + 1});
  group.start_reduce_scatter(part, all);
  group.finish_all();
  for (float& value : own) value *= static_cast<float>(size);
  expect("a reduce-scatter", part, own);
}

void check_all_to_all(Group& group, Backend& backend, int rank, int size, int64_t count, std::string_view remedy) {
  const std::shared_ptr<void> memory = memory_for_test(backend, 2 * count * size);
  const Tensor both = Tensor::dense(memory.get(), DType::kFp32, int64_t{2} * size, count);
  const Tensor sent = both.slice_rows({0, size});
  const Tensor received = both.slice_rows({size, both.rows});
  std::vector<float> values(sent.size());
  for (int64_t i = 0; i < sent.size(); ++i) values[i] = value_of(rank, i);
  backend.upload(sent.flat(), view_of(values));
  backend.run(op::Copy{received, sent});
  group.all_to_all(part_for_each_row(received), part_for_each_row(sent));
  backend.download(view_of(values), received.flat());
  for (int64_t i = 0; i < received.size(); ++i) {
    if (values[i] != value_of(i / count, rank * count + i % count)) fail_test("an all-to-all", backend, size, remedy);
  }
}

}  // namespace preftune::inline backend
