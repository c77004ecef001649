#!/bin/bash
# Submit from the project's folder, with its environment active:
#     sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 scripts/train.sbatch batch_size=64
# Ask for one task per GPU, and for more cores per task than `workers`. Arguments after the script
# go to `train`. A sweep takes one task, which uses all of its GPUs, and spreads over a job array:
#     sbatch --array=0-3 --gpus-per-node=1 scripts/train.sbatch sweep optimizer.lr=1e-3,3e-4 seed=0,1
#SBATCH --job-name={{ cookiecutter.project_slug }}
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

command=train
if [ "$1" = sweep ]; then command=sweep; shift; fi
# One task of an array has the whole array's SLURM_JOB_ID, so name each by its index.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

# SLURM sends this shell USR1 before the time limit, and TERM when the job is cancelled. Either way
# the ranks get SIGTERM, which makes them save and exit, and the shell stays until they have.
stop_ranks() { scancel --quiet --signal=TERM "$job" & }
requeue=
trap 'requeue=yes; stop_ranks' USR1
trap 'requeue=; stop_ranks' TERM

# setsid keeps this shell's signals from srun, which answers SIGTERM by killing the ranks.
# Without --kill-on-bad-exit, the others would wait in NCCL for a rank that has failed.
# Some releases of srun do not inherit --cpus-per-task.
setsid srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    python -m {{ cookiecutter.project_slug }} "$command" "$@" &
srun=$!

# A signal cuts `wait` short.
while kill -0 "$srun" 2>/dev/null; do wait "$srun"; done
wait "$srun"
status=$?
trap - TERM
jobs -p | xargs --no-run-if-empty kill 2>/dev/null  # scancel keeps retrying on a cancelled job

if [ -n "$requeue" ] && [ "$status" -ne 0 ]; then
    scontrol requeue "$job"  # the same command continues the run
fi
exit "$status"
