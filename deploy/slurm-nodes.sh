#!/bin/bash
# For nodes that write to their own disks. With a shared file system, use slurm.sh.
# Usage: sbatch --job-name run1 --nodes 4 slurm-nodes.sh train.py --out {run} --resume-from={checkpoint}
# The same line, submitted again or requeued, carries on from the last checkpoint that every node has sent.
#
#SBATCH --time=24:00:00
#SBATCH --output=%x-%j.out
#SBATCH --ntasks-per-node=1
# Ten minutes before the time limit, each node's artsync gets SIGTERM, stops its trainer, and pushes.
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${1:?Give the training script after the name of this one}"
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR

# After SIGTERM, torchrun 2.12 or later gives its workers this many seconds to save. Its default is 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-480}

# Waits for the process $child_pid and returns its status. A trapped signal interrupts a plain `wait`.
wait_for_child() {
    while kill -0 "$child_pid" 2>/dev/null; do
        wait "$child_pid" || true
    done
    wait "$child_pid"
}

run_on_node() {
    local run=${LOCAL_DISK:-${TMPDIR:-/tmp}}/$USER/runs/$SLURM_JOB_NAME
    # The children ignore SIGUSR1. It would kill torchrun on a cluster that signals every process of a task.
    trap '' USR1
    # torchrun and artsync must give a node the same number, or it would resume with another's log.
    artsync run "$run" --node auto --resume --snapshot-every checkpoint --keep-last 2 -- \
        torchrun --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" --nproc-per-node=auto \
        --master-addr="$MASTER_ADDR" --master-port=29500 "${@//\{run\}/"$run"}" &
    child_pid=$!
    # Only the first signal is forwarded, since a second SIGTERM would interrupt torchrun's wait for the save.
    trap 'trap "" TERM USR1; kill -TERM "$child_pid" 2>/dev/null' TERM USR1
    wait_for_child
}

# srun answers SIGTERM by killing its tasks, but it forwards SIGUSR1, which each node turns back into SIGTERM.
# With job control, srun has its own process group, so a signal to this script's group does not reach it.
set -m
srun bash -c "$(declare -f wait_for_child run_on_node); run_on_node \"\$@\"" bash "$@" &
child_pid=$!
set +m
trap 'kill -USR1 "$child_pid" 2>/dev/null || true' TERM
wait_for_child
