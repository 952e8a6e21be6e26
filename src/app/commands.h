// The commands that run on any number of ranks, one file each.
#pragma once

#include "app/options.h"
#include "parallel/world.h"

namespace preftune {

void run_train(const World& world, const Options& options);
void run_eval(const World& world, const Options& options);
void run_plan(const World& world, const Options& options);
void run_score(const World& world, const Options& options);
void run_data(const World& world, const Options& options);
void run_generate(const World& world, const Options& options);
void run_doctor(const World& world, const Options& options);
void run_fetch(const World& world, const Options& options, const std::string& name);

}  // namespace preftune
