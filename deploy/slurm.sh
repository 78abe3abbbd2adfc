#!/bin/bash
# Usage: sbatch --job-name run1 slurm.sh [srun] python train.py --out logs/ex/run1 --resume-from={checkpoint}
# Write srun's own options as --name=value.
# The same line, submitted again or requeued, carries on from the latest checkpoint.
#
#SBATCH --time=24:00:00
#SBATCH --output=%x-%j.out
# Ten minutes before the time limit, the trainer gets SIGUSR1. On that, Lightning saves and requeues the job.
# For a trainer that saves on SIGTERM, leave out srun and submit with --signal=B:TERM@600.
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

program=${1:?Give the training command after the name of this script}

# After a stop signal, torchrun 2.12 or later gives its workers this many seconds to save. Its default is 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-480}
# By default SIGUSR1 kills torchrun. With this, it forwards the signal to its workers and waits for them.
export PET_SIGNALS_TO_HANDLE=${PET_SIGNALS_TO_HANDLE:-SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1}

# srun answers SIGTERM by killing its tasks before they can save, but it passes SIGUSR1 on.
stop_signal=TERM
if [[ ${program##*/} == srun ]]; then
    stop_signal=USR1
    # Preemption and scancel signal only srun's tasks. `artsync step` goes before their program, to hear of that.
    for ((at = 2; at <= $#; at++)); do
        if [[ ${!at} != -* && -n $(type -P -- "${!at}") ]]; then
            set -- "${@:1:at-1}" artsync step -- "${@:at}"
            break
        fi
    done
fi

# With exec, artsync itself traps the batch script's signals, and pushes when the trainer has ended.
exec artsync run "logs/ex/$SLURM_JOB_NAME" --resume --snapshot-every checkpoint --keep-last 2 \
    --stop-signal "$stop_signal" -- "$@"
