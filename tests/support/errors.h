// A matcher for the messages that users see.
#pragma once

#include <gmock/gmock.h>

#include "base/error.h"

namespace preftune {

// EXPECT_THAT([&] { ... }, RefusesWith("line 3", "rejected")): an InputError whose message holds every part.
template <class... Parts>
auto RefusesWith(const Parts&... parts) {
  return testing::ThrowsMessage<InputError>(testing::AllOf(testing::HasSubstr(parts)...));
}

}  // namespace preftune
