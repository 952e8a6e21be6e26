// The commands that run on any number of ranks, one file each.
#pragma once

#include "cli/options.h"
#include "parallel/world.h"

namespace preftune::app {

void run_train(const parallel::World& world, const cli::Options& options);
void run_eval(const parallel::World& world, const cli::Options& options);
void run_plan(const parallel::World& world, const cli::Options& options);
void run_score(const parallel::World& world, const cli::Options& options);
void run_data(const parallel::World& world, const cli::Options& options);
void run_generate(const parallel::World& world, const cli::Options& options);
void run_doctor(const parallel::World& world, const cli::Options& options);
void run_fetch(const parallel::World& world, const cli::Options& options, const std::string& name);

}  // namespace preftune::app
