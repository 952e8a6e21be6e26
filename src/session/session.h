// How every job starts: it opens the device, opens its models, plans a layout, checks the GPU and reserves the memory.
// A command reads its rows in between, since the plan depends on them.
#pragma once

#include <memory>
#include <optional>

#include "job/models.h"
#include "plan/planner.h"
#include "runtime/runtime.h"
#include "train/frozen_model.h"

namespace preftune::session {

// The constructors and all methods that are not const are collective.
class Session {
 public:
  // Opens this rank's device, and the model.
  Session(const parallel::World& world, const runtime::RuntimeSettings& runtime, const load::ModelSettings& model);
  // For a job on a machine that is only described. It reads the models' config.json alone, and cannot be started.
  Session(const parallel::World& world, const runtime::RuntimeSettings& runtime, const load::ModelSettings& model,
          runtime::Machine machine);

  // The reference, reward model or teacher that the settings name. Call it once the policy's vocabulary has its final
  // size.
  void open_other_models(const job::JobSettings& settings);

  const parallel::World& world() const { return world_; }
  const runtime::Machine& machine() const { return machine_; }
  DType precision() const { return precision_; }
  job::Models& models() { return models_; }

  // Where completions are sampled, `workload` is that of the prompts. Throws InputError if a text is too long.
  plan::PlannedJob describe(const job::JobSettings& settings, const plan::Workload& workload,
                            const std::optional<plan::Training>& training) const;

  // Plans the job, joins the mesh, checks the GPU and reserves the memory. `recorded` is kept if it fits.
  void start(const job::JobSettings& settings, const plan::Workload& workload,
             const std::optional<plan::Training>& training = {}, const std::optional<runtime::Layout>& recorded = {});
  // The same for prompts that are still to come. Their memory is not known, so it takes the simplest layout and
  // reserves none. Up to `sequences` samples run at once, and `group` of them share a prompt.
  void start_generating(const runtime::LayoutSettings& layout, const generate::GenerationSettings& generation,
                        int64_t sequences, int64_t group);

  // The rest is for a session that has started.

  const runtime::Runtime& runtime() const { return runtime_.value(); }
  const plan::Candidate& chosen() const { return chosen_; }
  train::FrozenModel load_frozen_policy(const job::MicroBatchSettings& micro_batches);
  // Loads the job's teacher, and makes it that of `student`, which it must outlive.
  std::unique_ptr<train::FrozenModel> load_teacher(train::BatchRunner& student);
  // Whether every node can hold its ranks' snapshots beside all that the plan will take.
  bool snapshot_fits();

 private:
  void open_policy(const load::ModelSettings& settings);
  void join_mesh();

  const parallel::World& world_;
  hf::ModelParts parts_;
  std::optional<runtime::Hardware> hardware_;  // Until the runtime takes it.
  runtime::Machine machine_;
  DType precision_ = DType::kFp32;
  job::Models models_;
  plan::Candidate chosen_;
  std::optional<runtime::Runtime> runtime_;
};

}  // namespace preftune::session
