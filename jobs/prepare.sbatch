#!/bin/bash
# sbatch jobs/prepare.sbatch [what `mpitrain prepare` takes]
# Alone, it makes example.h5 from the demo's synthetic sentences. It requeues itself until the corpus is whole.
#SBATCH --job-name=prepare
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --signal=B:USR1@120

# Site settings
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --time=01:00:00
##SBATCH --partition=YOUR_PARTITION
##SBATCH --account=YOUR_ACCOUNT
# module load openmpi
source "${VENV:-.venv}/bin/activate" || exit
LAUNCHER=${LAUNCHER:-mpirun} # or srun

source <(python -m mpitrain.slurm)
if (($# == 0)); then
  text=mpitrain-demo/synthetic
  [[ -f $text-train.en ]] || launch mpitrain demo || exit
  set -- --source $text-train.en --target $text-train.de \
    --valid-source $text-valid.en --valid-target $text-valid.de --out example.h5
fi
launch mpitrain prepare "$@"
