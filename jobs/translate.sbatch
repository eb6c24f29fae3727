#!/bin/bash
# sbatch jobs/translate.sbatch [what `mpitrain translate` takes, with --input and --output]
# Alone, it translates the demo's test sentences with runs/example. It requeues itself until the output is whole.
#SBATCH --job-name=translate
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
(($#)) || set -- runs/example --input mpitrain-demo/synthetic-test.en --output example.de
launch mpitrain translate "$@"
