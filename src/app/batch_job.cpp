#include "app/batch_job.h"

#include <algorithm>
#include <vector>

#include "base/environment.h"
#include "base/files.h"
#include "base/paths.h"
#include "base/percent_encoding.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/manifest.h"

namespace preftune::app {
namespace {

namespace fs = std::filesystem;

// A line for each finished checkpoint, which changes if that is written again.
std::vector<std::string> checkpoint_stamps(const fs::path& output_dir) {
  std::vector<std::string> stamps;
  for (const fs::path& folder :
       is_folder(output_dir) ? checkpoint::list_checkpoints(output_dir) : std::vector<fs::path>{}) {
    std::error_code unfinished;
    const auto written = fs::last_write_time(folder / checkpoint::kManifestFile, unfinished);
    if (!unfinished)
      stamps.push_back(fmt::format("{} {}\n", folder.filename().string(), written.time_since_epoch().count()));
  }
  return stamps;
}

// A file in output_dir that lists the checkpoints which were there before the job, if there were any.
class EarlierCheckpoints {
 public:
  EarlierCheckpoints(const fs::path& output_dir, const std::string& job)
      : output_dir_(output_dir), file_(output_dir / (".checkpoints-before-job-" + percent_encoded(job))) {}

  void record() const {
    std::string text;
    for (const std::string& stamp : checkpoint_stamps(output_dir_)) text += stamp;
    if (!text.empty()) write_file(file_, text);
  }

  bool job_has_saved() const {
    const std::string earlier = is_here(file_) ? read_file(file_) : "";
    return std::ranges::any_of(checkpoint_stamps(output_dir_),
                               [&](const std::string& stamp) { return earlier.find(stamp) == std::string::npos; });
  }

  void forget() const {
    std::error_code absent;
    fs::remove(file_, absent);
  }

 private:
  fs::path output_dir_;
  fs::path file_;
};

}  // namespace

void train_as_batch_job(const parallel::World& world, cli::Options options,
                        const std::function<void(const cli::Options&)>& train) {
  std::optional<EarlierCheckpoints> earlier;
  bool resumes = false;
  world.on_first_rank([&] {
    const std::optional<std::string> job = first_variable({"PREFTUNE_BATCH_JOB"});
    if (!job) return;
    const std::string asked = options.text("resume_from_checkpoint");
    resumes = asked == "auto" || (asked.empty() && !options.boolean("overwrite_output_dir"));
    if (resumes) return;
    earlier.emplace(options.required("output_dir"), *job);
    if (first_variable({"SLURM_RESTART_COUNT"}).value_or("0") == "0") {
      earlier->record();
    } else {
      resumes = earlier->job_has_saved();
    }
  });
  if (world.all().max(resumes ? 1 : 0) > 0) options.set("resume_from_checkpoint", "auto", "the batch job");
  try {
    train(options);
  } catch (const parallel::SharedFailure& end) {
    // A job that was only stopped may be requeued.
    if (earlier && end.is_error()) earlier->forget();
    throw;
  }
  if (earlier) earlier->forget();
}

}  // namespace preftune::app
