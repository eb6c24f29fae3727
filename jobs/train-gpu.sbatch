#!/bin/bash
# sbatch jobs/train-gpu.sbatch [what `mpitrain train` takes]
# Alone, it trains runs/example on example.h5. It saves and requeues itself until the run is finished.
# It needs `make install CUDA=12` (or 13), and has never run on GPU nodes.
#SBATCH --job-name=train
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --signal=B:USR1@120

# Site settings. One rank for each GPU. Ask for GPUs by node: by task, a rank cannot reach its neighbours'.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
##SBATCH --partition=YOUR_PARTITION
##SBATCH --account=YOUR_ACCOUNT
# module load openmpi
source "${VENV:-.venv}/bin/activate" || exit
LAUNCHER=${LAUNCHER:-mpirun} # or srun

source <(python -m mpitrain.slurm)
(($#)) || set -- --data example.h5 --out runs/example
launch mpitrain train --device cuda "$@"
