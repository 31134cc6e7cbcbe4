#!/bin/bash
# An elastic job on Slurm, which requeues itself until training has finished:
#
#     sbatch --nodes=4 --gpus-per-node=8 examples/train.sbatch python train.py
#
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
# The nodes get SIGTERM a minute before the time limit, and save.
#SBATCH --signal=TERM@60
set -u

ranks_per_node=${SLURM_GPUS_ON_NODE:-1}
# Every node must see this folder.
state=${STATE_DIR:-$PWD/state}
key=$state/key-$SLURM_JOB_ID
port=$((20000 + SLURM_JOB_ID % 9000))

mkdir -p "$state"
(umask 077 && head -c 32 /dev/urandom | base64 >"$key")
# Slurm sends SIGTERM to every process, and the nodes need this one to stay while they save.
trap : TERM

shoal coordinator --key-file "$key" --port "$port" --linger 1 \
  -np $((SLURM_JOB_NUM_NODES * ranks_per_node)) --min-np "$ranks_per_node" &
coordinator=$!

srun --no-kill --kill-on-bad-exit=0 --wait=0 \
  launch --join "$SLURMD_NODENAME:$port" --key-file "$key" -np "$ranks_per_node" \
  --state-dir "$state" --grace-period 25 "$@"
nodes=$?

# The coordinator knows whether training finished, whatever became of single nodes.
kill "$coordinator" 2>/dev/null
wait "$coordinator"
status=$?
rm -f "$key"

# Both 74 and 75 mean "stopped, run it again". With 74, the last steps could not be saved.
if ((status == 74 || status == 75)); then
  # Nodes that ended by themselves, as on a bad flag, would only do so again.
  ((nodes == 74 || nodes == 75 || nodes > 128)) || exit "$nodes"
  # A job that was cancelled is no longer running, and must not come back.
  if [[ $(squeue --noheader --format=%T --jobs="$SLURM_JOB_ID") == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$status"
