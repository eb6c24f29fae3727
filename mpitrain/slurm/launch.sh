# launch COMMAND...: runs it on every rank of this job with $LAUNCHER (mpirun or srun), and returns its status.
# Work that can be continued, such as train, is warned before the job's end, is requeued once it has saved, and
# starts again in this allocation if a rank dies or a node is lost. The files $note* are shared with the ranks.
launch() {
  local note start first="" earlier_steps pid="" status position outcome="" cancelled="" restarted=""
  local last_fault="" furthest=-1 faults=0 lost_before=${MPITRAIN_LOST_NODES:-}
  export SLURM_EXPORT_ENV=ALL # Under SBATCH_EXPORT=NONE, srun would give the ranks an empty environment.
  # A container or a job step may have a /tmp of its own, but it sees the working folder.
  note=$(mktemp "$PWD/.mpitrain-XXXXXX" 2>/dev/null || mktemp) || return
  : >"$note.warnings"
  local cause=${MPITRAIN_CAUSE_NOTE:-/dev/null}
  trap 'mpitrain_warn SIGUSR1' USR1
  trap 'mpitrain_warn SIGUSR2' USR2
  trap 'cancelled=yes; mpitrain_warn SIGTERM' TERM INT
  while [[ -z $outcome ]]; do
    : >"$note.position" >"$note.final"
    : >"$cause" || true
    earlier_steps=$(mpitrain_steps)
    mpitrain_choose_launcher
    # Launchers read words such as ":" and "--mca" wherever they stand, so the command goes as one word.
    MPITRAIN_REQUEUE_NOTE=$note "${start[@]}" bash -c "${first}exec $(LC_ALL=C printf '%q ' "$@")" </dev/null &
    pid=$!
    while kill -0 "$pid" 2>/dev/null; do wait "$pid" || true; done # Each signal ends a wait.
    wait "$pid" && status=0 || status=$?
    pid=""
    read -r position <"$note.position" || true
    mpitrain_judge
  done
  trap : USR1 USR2 TERM INT
  rm -f "$note" "$note".{warnings,position,final}
  [[ $status != 0 && $outcome != requeue ]] || rm -f "${MPITRAIN_CAUSE_NOTE:-}"
  if [[ $outcome == requeue ]]; then
    mpitrain_requeue
    status=75
  elif [[ $status == 75 ]]; then
    echo "Not requeueing: the job was cancelled or made no progress. Submit it again to continue." >&2
  fi
  trap - TERM INT
  return "$status"
}

mpitrain_choose_launcher() {
  if [[ ${LAUNCHER:-mpirun} != srun ]]; then
    # mpirun starts one daemon a node through srun, which must not confine it to one rank's cores.
    start=(env -u SLURM_CPUS_PER_TASK -u SLURM_TRES_PER_TASK)
    if [[ -n ${SLURM_JOB_GPUS:-} && -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
      # Hydra would give every node this one's GPUs. Slurm sets the others', but mpirun may start these ranks itself.
      start+=(-u CUDA_VISIBLE_DEVICES)
      printf -v first '[[ $(uname -n) != %q ]] || export CUDA_VISIBLE_DEVICES=%q; ' "$(uname -n)" "$CUDA_VISIBLE_DEVICES"
    fi
    start+=(mpirun --bind-to none)
    return
  fi
  start=(srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})
  start+=(${MPITRAIN_LOST_NODES:+"--nodelist=$SLURM_JOB_NODELIST"})
  [[ -n ${SLURM_MPI_TYPE:-} ]] || case ${CRAY_MPICH_VERSION:+Cray}$(mpiexec --version 2>&1) in
    Cray*) [[ $(srun --mpi=list 2>&1) != *cray_shasta* ]] || start+=(--mpi=cray_shasta) ;;
    *open-mpi*) start+=(--mpi=pmix) ;;
    *HYDRA* | *Intel*) start+=(--mpi=pmi2) ;;
  esac
}

# Ranks that read the notes need no signal. Others get USR1, since on TERM a launcher kills them.
mpitrain_warn() {
  echo "$1" >>"$note.warnings" || true
  [[ -n $pid && -z $(<"$note.position") ]] || return 0
  # A launcher that is a shell script, as Intel's mpirun is, would die of the signal.
  [[ $(head -c 2 "$(command -v "${LAUNCHER:-mpirun}")" | tr -d '\0') == '#!' ]] || kill -USR1 "$pid" 2>/dev/null || true
}

# Sets outcome to "end" or "requeue", or leaves it empty to start again.
mpitrain_judge() {
  outcome=end
  if [[ $status == 0 || -n $cancelled ]]; then
    return
  elif [[ -n $(<"$note") || ($status == 75 && -n $restarted) ]]; then
    outcome=requeue
  elif [[ $status == 2 && ${MPITRAIN_LOST_NODES:-} != "$lost_before" ]]; then
    echo "The command does not fit the nodes that are left." >&2
    outcome=requeue
  elif [[ $status != 2 && $status != 75 ]]; then
    mpitrain_judge_fault
  fi
}

mpitrain_judge_fault() {
  local lost="" step
  # Hydra's launchers leave their step behind, with ranks that are still running.
  for step in $(mpitrain_steps | grep -vxF "$earlier_steps"); do
    scancel --signal=KILL "$step" 2>/dev/null || true
  done
  mpitrain_give_up_lost_nodes
  if [[ -n $cancelled || (-z $lost && -n $(<"$note.final")) ]]; then
    return
  elif [[ -z $position ]]; then # The work had not begun, or cannot be continued, or has said why it failed.
    [[ -z $lost ]] || outcome=requeue
    return
  fi
  local reached=0${position//[^0-9]/}
  if ((10#$reached > furthest)); then
    furthest=$((10#$reached))
    faults=0
  fi
  faults=$((faults + 1))
  if [[ $position == "$last_fault" ]]; then
    echo "mpitrain: the ranks died twice after $position, so another start would not help." \
      "Too little memory is the usual cause: see the job's log, and \`mpitrain plan\`." | tee "$cause" >&2
  elif ((faults > 3)); then
    echo "mpitrain: the ranks died $faults times without getting further, last after $position." | tee "$cause" >&2
  else
    echo "The ranks died after $position. Starting again on ${SLURM_JOB_NUM_NODES:-1} node(s)." >&2
    last_fault=$position
    outcome=""
    # A fault in the save that a warning called for might recur in every allocation.
    [[ -s $note.warnings && -z $lost ]] || restarted=yes
  fi
}

# Sets lost, and hides those nodes from the launchers, which read the allocation from these variables.
mpitrain_give_up_lost_nodes() {
  ((${SLURM_JOB_NUM_NODES:-1} > 1)) || return 0
  local all left ranks=${SLURM_NTASKS_PER_NODE:-${SLURM_TASKS_PER_NODE%%[(,]*}}
  all=($(scontrol show hostnames "$SLURM_JOB_NODELIST")) || return 0
  left=($(mpitrain_answering "${all[@]}"))
  ((0 < ${#left[@]} && ${#left[@]} < ${#all[@]})) || return 0 # If not even this node answers, srun cannot tell.
  lost=$(printf '%s\n' "${all[@]}" "${left[@]}" | sort | uniq -u | xargs)
  echo "Lost node(s): $lost." >&2
  left=($(printf '%s\n' "${all[@]}" | grep -vxF "${lost// /$'\n'}")) # In Slurm's order again.
  export MPITRAIN_LOST_NODES="${MPITRAIN_LOST_NODES:-} $lost"
  export SLURM_{JOB_,}NODELIST="$(IFS=,; echo "${left[*]}")"
  export SLURM_{JOB_NUM_NODES,NNODES}=${#left[@]}
  export SLURM_{NTASKS,NPROCS}=$((ranks * ${#left[@]}))
  export SLURM_TASKS_PER_NODE="$ranks(x${#left[@]})"
  export SLURM_JOB_CPUS_PER_NODE="${SLURM_JOB_CPUS_PER_NODE%%[(,]*}(x${#left[@]})"
  # The dead step keeps its cores and memory for minutes, so the next overlaps it and reserves no memory.
  export MPITRAIN_MEM_PER_NODE=${MPITRAIN_MEM_PER_NODE:-${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * ${SLURM_CPUS_ON_NODE:-0}))}}
  export SLURM_OVERLAP=1 SLURM_MEM_PER_NODE=0
  unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU
}

# Prints those of these nodes that can start a task. A set that fails is tried again in up to 16 parts at once.
mpitrain_answering() {
  local first part=$((($# + 15) / 16))
  if SLURM_OVERLAP=1 timeout -k 5 30 srun --mpi=none --mem=0 --nodes=$# --ntasks=$# --ntasks-per-node=1 \
    --nodelist="$(IFS=,; echo "$*")" true </dev/null &>/dev/null; then
    printf '%s\n' "$@"
  elif (($# > 1)); then
    for ((first = 1; first <= $#; first += part)); do
      mpitrain_answering "${@:first:part}" &
    done
    wait
  fi
}

# One task of an array has the array's own id, which to Slurm's commands means all the tasks.
mpitrain_job() {
  echo "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_JOB_ID:+_$SLURM_ARRAY_TASK_ID}"
}

mpitrain_steps() {
  timeout 30 squeue --noheader --steps --jobs="$(mpitrain_job)" --format=%i 2>/dev/null | grep -E "\.[0-9]+$" || true
}

mpitrain_requeue() {
  echo "Requeueing job $(mpitrain_job)." >&2
  scontrol requeue "$(mpitrain_job)" || echo "Slurm refused; submit the job again to continue." >&2
}
