#include "cases/check.h"

namespace preftune::cases {

Check check_of(const Case& c) {
  return {c.name, [c](Backend& backend) -> std::string {
            const Result first = run_case(c, backend);
            const std::string difference = compare(first, run_plain(c), kCheckError);
            if (!difference.empty()) return difference.substr(0, difference.find('\n'));
            return run_case(c, backend) == first ? "" : kNotRepeatable;
          }};
}

}  // namespace preftune::cases
