// The NCCL group, on however many ranks mpirun starts. On a real host, each takes the GPU of its rank.
#include <gmock/gmock.h>
#include <mpi.h>

#include <set>
#include <string>
#include <vector>

#include "base/error.h"
#include "cuda/loaded_module.h"

namespace preftune {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

void check(int status) { require(status == MPI_SUCCESS, "MPI works"); }

// Its `rank` and `size` are those within `members`.
Rendezvous place_in(MPI_Comm members) {
  Rendezvous place;
  check(MPI_Comm_rank(members, &place.rank));
  check(MPI_Comm_size(members, &place.size));
  return place;
}

class Nccl : public testing::Test {
 protected:
  Nccl() {
    std::string reason;
    const int devices = module_under_test().device_count(reason);
    if (devices == 0) throw Error("{}", reason);
    gpu = module_under_test().open(rank % devices);
    group = connect(MPI_COMM_WORLD);
  }

  std::unique_ptr<Group> connect(MPI_Comm members) {
    Rendezvous rendezvous = place_in(members);
    rendezvous.broadcast = [&](std::span<std::byte> bytes) {
      check(MPI_Bcast(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, 0, members));
    };
    rendezvous.watch = [this](std::string_view waiting_in, double seconds) {
      if (seconds > patience) throw Error("gave up in {}", waiting_in);
    };
    return gpu->connect(rendezvous);
  }

  // Each is rank + 1.
  DeviceTensor mine(int64_t count, DType dtype = DType::kFp32) const {
    return {*gpu, std::vector(count, static_cast<float>(rank + 1)), dtype};
  }

  const int rank = place_in(MPI_COMM_WORLD).rank;
  const int size = place_in(MPI_COMM_WORLD).size;
  const int total = size * (size + 1) / 2;
  double patience = 100;
  std::unique_ptr<Backend> gpu;
  std::unique_ptr<Group> group;
};

TEST_F(Nccl, EachRankHasAGpuOfItsOwn) {
  const std::string& identity = gpu->info().identity;
  const int length = static_cast<int>(identity.size());
  std::string all(size * identity.size(), ' ');
  check(MPI_Allgather(identity.data(), length, MPI_CHAR, all.data(), length, MPI_CHAR, MPI_COMM_WORLD));
  std::set<std::string> distinct;
  for (int i = 0; i < size; ++i) distinct.insert(all.substr(i * length, length));
  EXPECT_EQ(distinct.size(), size);
}

TEST_F(Nccl, SumsBetweenTheOperationsBeforeAndAfter) {
  for (const DType dtype : {DType::kFp32, DType::kBf16, DType::kFp16}) {
    for (const int64_t count : {0, 1, 100'003}) {
      const DeviceTensor source = mine(count, dtype);
      const DeviceTensor values(*gpu, dtype, 1, count);
      const DeviceTensor result(*gpu, DType::kFp32, 1, count);
      gpu->run(op::Copy{*values, *source});
      group->all_reduce(*values);
      gpu->run(op::Copy{*result, *values});
      EXPECT_TRUE(result.download() == std::vector<float>(count, total)) << name_of(dtype) << ", " << count;
    }
  }
}

TEST_F(Nccl, GathersInTheOrderOfTheRanks) {
  const DeviceTensor source = mine(3);
  const DeviceTensor apart(*gpu, DType::kFp32, size, 3);
  const DeviceTensor in_place(*gpu, DType::kFp32, size, 3);
  group->all_gather(*apart, *source);
  gpu->run(op::Copy{in_place->slice_rows({rank, rank + 1}), *source});
  group->all_gather(*in_place, in_place->slice_rows({rank, rank + 1}));

  std::vector<float> expected;
  for (int member = 1; member <= size; ++member) expected.insert(expected.end(), 3, static_cast<float>(member));
  EXPECT_EQ(apart.download(), expected);
  EXPECT_EQ(in_place.download(), expected);
}

TEST_F(Nccl, ScattersSumsAndGathersThemAgainInPlaceOrNot) {
  for (const DType dtype : {DType::kFp32, DType::kBf16, DType::kFp16}) {
    for (const int64_t count : {0, 1, 10'007}) {
      std::vector<float> terms(size * count);
      std::vector<float> sums(size * count);
      for (int64_t i = 0; i < size * count; ++i) {
        terms[i] = static_cast<float>(i % 5 + rank + 1);
        sums[i] = static_cast<float>(i % 5 * size + total);
      }
      for (const bool in_place : {false, true}) {
        const DeviceTensor source(*gpu, terms, dtype);
        const DeviceTensor all(*gpu, dtype, 1, size * count);
        const DeviceTensor apart(*gpu, dtype, 1, count);
        const DeviceTensor result(*gpu, DType::kFp32, 1, size * count);
        const Tensor part = in_place ? all->slice_cols({rank * count, (rank + 1) * count}) : *apart;
        gpu->run(op::Copy{*all, *source});
        group->start_reduce_scatter(part, *all);
        group->finish_all();
        group->start_all_gather(*all, part);
        group->finish_all();
        gpu->run(op::Copy{*result, *all});
        EXPECT_TRUE(result.download() == sums) << name_of(dtype) << ", " << count << ", in place: " << in_place;
      }
    }
  }
}

// As in a backward pass: one group sums buckets in the background while the other sums activations.
TEST_F(Nccl, StartedSumsRunBesideAnotherGroupsWork) {
  MPI_Comm alike = MPI_COMM_NULL;
  check(MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &alike));
  const std::unique_ptr<Group> other = connect(alike);
  check(MPI_Comm_free(&alike));
  int total_of_alike = 0;
  for (int member = rank % 2; member < size; member += 2) total_of_alike += member + 1;

  constexpr int64_t kBuckets = 200;
  constexpr int64_t kCount = 50;
  const DeviceTensor source = mine(kCount);
  const DeviceTensor buckets(*gpu, DType::kFp32, kBuckets, kCount);
  const DeviceTensor activations(*gpu, DType::kFp32, kBuckets, kCount);
  for (int64_t i = 0; i < kBuckets; ++i) {
    gpu->run(op::Copy{activations->slice_rows({i, i + 1}), *source});
    other->all_reduce(activations->slice_rows({i, i + 1}));
    gpu->run(op::Copy{buckets->slice_rows({i, i + 1}), *source});
    group->start_all_reduce(buckets->slice_rows({i, i + 1}));
  }
  group->finish_all();
  EXPECT_THAT(buckets.download(), Each(total));
  EXPECT_THAT(activations.download(), Each(total_of_alike));
}

// The emulator refuses to load a kernel behind an unfinished collective, as that could hang.
TEST_F(Nccl, AProductThatFirstAccumulatesWaitsForTheCollectivesBeforeIt) {
  const DeviceTensor factor = mine(8);
  const DeviceTensor product = mine(64);
  const DeviceTensor values = mine(5);
  op::Matmul outer{.out = product->reshaped(8, 8), .a = *factor, .b = *factor, .transpose_a = true};
  gpu->run(outer);
  group->start_all_reduce(*values);
  outer.accumulate = true;
  gpu->run(outer);
  group->finish_all();
  EXPECT_THAT(product.download(), Each(2 * (rank + 1) * (rank + 1)));
}

TEST_F(Nccl, IsToldWhetherToSumInTheSwitch) { EXPECT_NE(std::getenv("NCCL_NVLS_ENABLE"), nullptr); }

TEST_F(Nccl, ARankMayWaitForItsResultWhileTheOthersAreInMpi) {
  const DeviceTensor values = mine(5);
  group->all_reduce(*values);
  if (rank == 0) {
    EXPECT_THAT(values.download(), Each(total));
  }
  check(MPI_Barrier(MPI_COMM_WORLD));
}

TEST_F(Nccl, AMissingRankEndsTheWaitAndNothingHangsAfterwards) {
  if (size == 1) GTEST_SKIP() << "it needs two ranks";
  const DeviceTensor values = mine(5);
  if (rank > 0) {
    patience = 0.3;
    const auto gave_up = ThrowsMessage<Error>(HasSubstr("gave up in an NCCL all-reduce"));
    EXPECT_THAT([&] { (group->all_reduce(*values), gpu->synchronize()); }, gave_up);
    EXPECT_THAT([&] { values.download(); }, gave_up);
    EXPECT_THAT([&] { group->all_reduce(*values); }, gave_up);
  }
  check(MPI_Barrier(MPI_COMM_WORLD));
  // The first rank's group goes as it would in a failing run: while an error unwinds the stack.
  const auto fail = [&] {
    const std::unique_ptr<Group> doomed = std::move(group);
    throw Error("this rank fails");
  };
  EXPECT_THAT(fail, ThrowsMessage<Error>(HasSubstr("this rank fails")));
}

TEST_F(Nccl, TheEmulatorNoticesDifferentCounts) {
  if (size == 1 || !is_emulated(*gpu)) GTEST_SKIP() << "it needs two emulated ranks";
  const DeviceTensor values = mine(rank == 0 ? 4 : 5);
  EXPECT_THAT([&] { group->all_reduce(*values); },
              ThrowsMessage<Error>(AllOf(HasSubstr("an NCCL all-reduce failed"), HasSubstr("same count"))));
}

TEST_F(Nccl, TheEmulatorNoticesDifferentCollectives) {
  if (size == 1 || !is_emulated(*gpu)) GTEST_SKIP() << "it needs two emulated ranks";
  const DeviceTensor all = mine(size);
  const DeviceTensor part = mine(1);
  EXPECT_THAT([&] { rank == 0 ? group->start_all_gather(*all, *part) : group->start_reduce_scatter(*part, *all); },
              ThrowsMessage<Error>(HasSubstr("the same collective")));
}

TEST_F(Nccl, TheEmulatorRefusesAnotherMembersPartAsInPlace) {
  if (size == 1 || !is_emulated(*gpu)) GTEST_SKIP() << "it needs two emulated ranks";
  const DeviceTensor all = mine(size);
  const int64_t next = (rank + 1) % size;
  const Tensor part = all->slice_cols({next, next + 1});
  EXPECT_THAT([&] { group->start_reduce_scatter(part, *all); },
              ThrowsMessage<Error>(AllOf(HasSubstr("an NCCL reduce-scatter failed"), HasSubstr("exactly in place"))));
}

}  // namespace
}  // namespace preftune

int main(int argc, char** argv) {
  int provided = 0;
  if (MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided) != MPI_SUCCESS) return 1;
  testing::InitGoogleMock(&argc, argv);
  const int status = RUN_ALL_TESTS();
  return MPI_Finalize() == MPI_SUCCESS ? status : 1;
}
