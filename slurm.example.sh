#!/bin/bash
# A batch script to adapt, for those who write their own: sbatch slurm.example.sh job.json
# `zerolora slurm job.json --submit` does the same and more. Run `zerolora prepare job.json` first if the compute
# nodes have no internet.

# One task for each GPU. Start them with srun, not with `deepspeed`, which dies of the warning signal.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --time=4:00:00
# Five minutes before the limit, every rank is told to save and exit with 75. Leave time for a step and a save.
#SBATCH --signal=USR1@300
# The same job then starts again, and adds to the same output file.
#SBATCH --requeue
#SBATCH --open-mode=append

spec=$1
python=${PYTHON:-.venv/bin/python}

# The ranks meet on the first node, which is where this script runs.
export MASTER_ADDR=${MASTER_ADDR:-$(hostname)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

srun --kill-on-bad-exit=0 --wait=20 "$python" -m launcher.run --spec "$spec"
status=$?

# Start again only after a stop, never after scancel, and not forever. A STOP file also gives 75, so end a job of this
# script with scancel, after which the ranks still save if they can within the site's KillWait.
if [ "$status" = 75 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 20 ] &&
  [ "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)" = RUNNING ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
