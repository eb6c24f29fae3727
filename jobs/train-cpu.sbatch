#!/bin/bash
# sbatch jobs/train-cpu.sbatch [what `mpitrain train` takes]
# Alone, it trains runs/example on example.h5. It saves and requeues itself until the run is finished.
#SBATCH --job-name=train
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --signal=B:USR1@120

# Site settings. Ranks times cores should fill a node.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
##SBATCH --partition=YOUR_PARTITION
##SBATCH --account=YOUR_ACCOUNT
# module load openmpi
source "${VENV:-.venv}/bin/activate" || exit
LAUNCHER=${LAUNCHER:-mpirun} # or srun

source <(python -m mpitrain.slurm)
(($#)) || set -- --data example.h5 --out runs/example
launch mpitrain train --device cpu "$@"
