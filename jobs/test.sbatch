#!/bin/bash
# sbatch jobs/test.sbatch [what pytest takes]
# Runs the unit tests under mpiexec, across nodes, from the top of a clone.
#SBATCH --job-name=test
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append

# Site settings
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:30:00
##SBATCH --partition=YOUR_PARTITION
##SBATCH --account=YOUR_ACCOUNT
# module load openmpi
source "${VENV:-.venv}/bin/activate" || exit
LAUNCHER=${LAUNCHER:-mpirun} # or srun

source <(python -m mpitrain.slurm)
scratch=$(mktemp -d "$PWD/.test-XXXXXX") || exit # the ranks write files together, so all nodes must see it
trap 'rm -rf "$scratch"' EXIT
launch env TMPDIR="$scratch" python -m pytest -q -p mpitrain.testing -p no:cacheprovider "$@"
