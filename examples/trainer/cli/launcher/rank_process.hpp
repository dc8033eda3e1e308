// How a process of the command becomes a rank, whether --gpus, mpirun or srun has started it.
#pragma once

namespace command {

/// The launcher calls this before it starts mpirun, to leave the ranks what `join_as_rank` needs.
/// `error_pipe` is a descriptor of the launcher, into which the ranks are to write their standard error. No
/// other thread may run yet.
void set_variables_for_ranks(int error_pipe);

/// Joins the team that this process was started in, if any, and sets up its output: only rank 0 prints, until
/// a follower has a failure of its own to report. Every process calls it first. No other thread may run yet.
void join_as_rank();

}  // namespace command
