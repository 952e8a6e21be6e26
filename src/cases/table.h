// How the files that hold cases add them to the table.
#pragma once

#include <fmt/format.h>

#include <string>
#include <utility>
#include <vector>

#include "cases/cases.h"

namespace preftune::cases {

// Adds the cases of one compute type.
struct Table {
  std::vector<Case>& cases;
  DType dtype;

  void add(const char* operation, const std::string& label, Layout layout, Prepare prepare, int head_size = 0) const {
    cases.push_back(
        {fmt::format("{}/{}/{}", operation, name_of(dtype), label), dtype, layout, std::move(prepare), head_size});
  }
};

// Each is called once for each of fp32, bf16 and fp16.
void add_decode_cases(const Table& table);
void add_delta_cases(const Table& table);
void add_divergence_cases(const Table& table);
void add_expert_cases(const Table& table);
void add_lora_cases(const Table& table);
void add_moment_cases(const Table& table);
void add_sampling_cases(const Table& table);
void add_sink_cases(const Table& table);

}  // namespace preftune::cases
