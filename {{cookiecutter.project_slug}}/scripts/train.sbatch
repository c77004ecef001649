#!/bin/bash
# Submit from the project's folder, with its environment active:
#     sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 scripts/train.sbatch batch_size=64
# Ask for one task per GPU. Arguments after the script go to `train`.
#SBATCH --job-name={{ cookiecutter.project_slug }}
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# SLURM warns this shell before the time limit. SIGTERM makes the ranks save and exit.
warned=
trap 'warned=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# In the background, because bash runs no trap while it waits for a foreground command.
srun python -m {{ cookiecutter.project_slug }} train "$@" &
wait $!
status=$?

if [ -n "$warned" ]; then
    wait $!  # the trap cut the first wait short
    status=$?
    if [ "$status" -eq 143 ]; then
        scontrol requeue "$SLURM_JOB_ID"  # the same command continues the run
    fi
fi
exit "$status"
