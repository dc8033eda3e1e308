#include "cli/launcher/launcher_environment.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "training/support/child_process.hpp"

// NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread yet.
namespace command {
namespace {

/// Removes each variable whose name begins with one of `prefixes`, and with none of `kept`.
void unset_variables(const std::vector<std::string_view>& prefixes,
                     const std::vector<std::string_view>& kept = {}) {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    const auto begins_it = [&](std::string_view prefix) { return setting.starts_with(prefix); };
    if (std::ranges::any_of(prefixes, begins_it) && std::ranges::none_of(kept, begins_it))
      names.emplace_back(setting.substr(0, setting.find('=')));
  }
  for (const std::string& name : names) ::unsetenv(name.c_str());
}

/// In a scheduler's job, mpirun starts no more ranks than the job has tasks, and within another launcher's
/// task it does not start at all. The job's cores and GPUs still bound the ranks, which inherit them.
void hide_outer_job() {
  unset_variables({"SLURM_", "PBS_", "LSB_", "PE_HOSTFILE", "PMI_", "PMIX_"}, {"PMIX_MCA_"});
  if (environment_path("OMPI_COMM_WORLD_SIZE").empty()) return;
  unset_variables({"OMPI_COMM_WORLD_", "OMPI_UNIVERSE_SIZE", "OMPI_MCA_ess", "OMPI_MCA_orte_",
                   "OMPI_MCA_pmix", "PRTE_LAUNCHED"});
}

/// Each version of Open MPI passes over the settings that it does not know. The user's own win.
void set_open_mpi_defaults() {
  for (const auto& [name, value] : {std::pair{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                                    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                                    {"OMPI_MCA_odls_base_sigkill_timeout", "0"},
                                    // One machine needs no network, and no ssh.
                                    {"OMPI_MCA_plm", "isolated"},
                                    {"OMPI_MCA_pml", "ob1"},
                                    {"OMPI_MCA_btl", "self,vader"},
                                    {"OMPI_MCA_oob_tcp_if_include", "lo"},
                                    // Containers often forbid one process to read another's memory.
                                    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"},
                                    {"OMPI_MCA_smsc", "^cma"}})
    ::setenv(name, value, 0);
}

}  // namespace

void prepare_launcher_environment() {
  hide_outer_job();
  set_open_mpi_defaults();
}

}  // namespace command
// NOLINTEND(concurrency-mt-unsafe)
