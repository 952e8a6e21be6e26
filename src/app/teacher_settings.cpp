#include "app/teacher_settings.h"

#include "base/error.h"

namespace preftune::app {

std::optional<job::TeacherSettings> teacher_settings(const cli::Options& options) {
  if (options.text("objective") != "distill") return std::nullopt;
  job::TeacherSettings teacher{.name_or_path = options.text("teacher_model_name_or_path"),
                               .revision = options.text("teacher_model_revision"),
                               .random_init = options.boolean("teacher_random_init")};
  if (teacher.name_or_path.empty())
    throw InputError(
        "distill needs a teacher. Set teacher_model_name_or_path to a model with the student's tokenizer.");
  if (options.boolean("teacher_load_in_4bit")) teacher.format = WeightFormat::kNf4;
  if (options.boolean("teacher_load_in_8bit")) {
    if (is_quantised(teacher.format))
      options.refuse("teacher_load_in_8bit", "and teacher_load_in_4bit is set too. Keep one of the two.");
    teacher.format = WeightFormat::kInt8;
  }
  return teacher;
}

}  // namespace preftune::app
