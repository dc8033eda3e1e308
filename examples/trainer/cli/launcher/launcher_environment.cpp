#include "cli/launcher/launcher_environment.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "training/support/child_process.hpp"

// NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread yet.
namespace command {
namespace {

/// Removes each variable whose name begins with one of `prefixes`, and with none of `exceptions`.
void unset_variables(const std::vector<std::string_view>& prefixes,
                     const std::vector<std::string_view>& exceptions = {}) {
  // The names are gathered first, because removing a variable changes `environ`.
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    const auto is_prefix = [&](std::string_view prefix) { return setting.starts_with(prefix); };
    if (std::ranges::any_of(prefixes, is_prefix) && std::ranges::none_of(exceptions, is_prefix))
      names.emplace_back(setting.substr(0, setting.find('=')));
  }
  for (const std::string& name : names) ::unsetenv(name.c_str());
}

/// Hides a scheduler's job or another launcher from mpirun. In a job, mpirun would start no more ranks than
/// the job has tasks, and within another launcher's task it would not start at all. The job's cores and GPUs
/// still bound the ranks, which inherit them.
void hide_outer_job() {
  unset_variables({"SLURM_", "PBS_", "LSB_", "PE_HOSTFILE", "PMI_", "PMIX_"}, {"PMIX_MCA_"});
  const bool runs_under_mpirun = !environment_path("OMPI_COMM_WORLD_SIZE").empty();
  if (!runs_under_mpirun) return;
  unset_variables({"OMPI_COMM_WORLD_", "OMPI_UNIVERSE_SIZE", "OMPI_MCA_ess", "OMPI_MCA_orte_",
                   "OMPI_MCA_pmix", "PRTE_LAUNCHED"});
}

/// Sets a variable unless the user has set it.
void set_default_variable(const char* name, const char* value) { ::setenv(name, value, 0); }

/// Some of these settings are for Open MPI 4, and some for 5. Each version ignores those that it does not
/// know.
void set_open_mpi_defaults() {
  // Containers often run as root.
  set_default_variable("OMPI_ALLOW_RUN_AS_ROOT", "1");
  set_default_variable("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
  // Once a rank has failed, the others can save nothing, so mpirun need not wait before it kills them.
  set_default_variable("OMPI_MCA_odls_base_sigkill_timeout", "0");
  // The ranks of one machine need no ssh and no network: they talk through shared memory.
  set_default_variable("OMPI_MCA_plm", "isolated");
  set_default_variable("OMPI_MCA_pml", "ob1");
  set_default_variable("OMPI_MCA_btl", "self,vader");
  set_default_variable("OMPI_MCA_oob_tcp_if_include", "lo");
  // Containers often forbid one process to read another's memory.
  set_default_variable("OMPI_MCA_btl_vader_single_copy_mechanism", "none");
  set_default_variable("OMPI_MCA_smsc", "^cma");
}

}  // namespace

void prepare_launcher_environment() {
  hide_outer_job();
  set_open_mpi_defaults();
}

}  // namespace command
// NOLINTEND(concurrency-mt-unsafe)
