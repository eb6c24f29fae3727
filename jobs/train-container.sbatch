#!/bin/bash
# sbatch jobs/train-container.sbatch [what `mpitrain train` takes]
# Trains in the image that jobs/mpitrain.def makes, with nothing installed outside it. It has never run.
#SBATCH --job-name=train
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --signal=B:USR1@120

# Site settings. For GPUs, add --gpus-per-node here and --nv after `exec`.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
##SBATCH --partition=YOUR_PARTITION
##SBATCH --account=YOUR_ACCOUNT
# module load apptainer
container=(apptainer exec --bind "$PWD" "${IMAGE:-mpitrain.sif}")
LAUNCHER=srun
export SLURM_MPI_TYPE=pmix # The image's Open MPI needs it, whatever the host's MPI is.

source <("${container[@]}" python -m mpitrain.slurm)
(($#)) || set -- --data example.h5 --out runs/example
launch "${container[@]}" mpitrain train "$@"
