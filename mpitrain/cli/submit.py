import argparse
import contextlib
import math
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from mpitrain.cli import COMMANDS, options, parse
from mpitrain.config import preset_named
from mpitrain.config.recipes import over_recipe
from mpitrain.console import Console
from mpitrain.errors import InputError
from mpitrain.slurm.arrays import TASK, for_task, tasks_of
from mpitrain.slurm.grid import grid_points
from mpitrain.slurm.request import LONGEST_NAME, JobRequest
from mpitrain.slurm.script import write_script
from mpitrain.slurm.submission import submit

CONTINUING = ("prepare", "train", "translate", "score", "generate")
"""The commands that stop at a warning, and go on from there."""
OUR_PROGRAM = (sys.executable, "-m", "mpitrain")
CHECKED_TASKS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nodes", type=int, default=1, metavar="N", help="default 1")
    add("--ranks-per-node", type=int, metavar="N", help="default: one for each GPU, or 1")
    add("--cpus-per-rank", type=int, metavar="N", help="cores for each rank's threads; by default the site's")
    add("--gpus-per-node", metavar="[TYPE:]N")
    add("--mem", metavar="SIZE", help="of each node, such as 64G; 0 asks for all")
    add("--time", metavar="T", help="of one allocation, as sbatch takes it; long commands requeue themselves")
    add("--partition", metavar="P")
    add("--account", metavar="A")
    add("--name", metavar="NAME", help="in squeue; by default that of the run or the output")
    add("--array", action=options.Once, metavar="SPEC", help=f"a job for each index, as in 0-7; {TASK} stands for it")
    add("--grid", action="append", default=[], metavar="KEY=A,B", help="a run for each combination of these settings")
    add("--after", action="append", default=[], metavar="JOB", help="start once these jobs have succeeded")
    add("--launcher", choices=["mpirun", "srun"], help="default: mpirun, if there is one")
    add("--sbatch", action="append", default=[], metavar="OPTION", help="any other, such as --sbatch=--qos=long")
    add("--dry-run", action="store_true", help="print the script, and submit nothing")
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="an mpitrain command, or any program")


def mpitrain_words(command: Sequence[str]) -> Sequence[str]:
    """The words after `mpitrain`, which may stand behind a wrapper such as `apptainer exec IMAGE` or `bash -c`."""
    for index, word in enumerate(command[:-1]):
        if Path(word).name == "mpitrain" and command[index + 1] in COMMANDS:
            return command[index + 1 :]
        if re.fullmatch("-l?c", word):
            with contextlib.suppress(ValueError):
                return mpitrain_words(shlex.split(command[index + 1]))
    return []


def output_of(words: Sequence[str]) -> str | None:
    output = None
    for word, following in zip(words, [*words[1:], None], strict=False):
        if word == "--":  # What follows is another command's, as when a job submits a job.
            break
        flag, equals, value = word.partition("=")
        if flag in ("--out", "--output"):
            output = value if equals else following
    return output


def without_output(command: Sequence[str]) -> list[str]:
    flags = [index for index, word in enumerate(command) if word.partition("=")[0] == "--out"]
    values = [index + 1 for index in flags if command[index] == "--out"]
    return [word for index, word in enumerate(command) if index not in (*flags, *values)]


def default_name(verb: str | None, output: str | None) -> str:
    """squeue shows only eight characters, so the part that tells jobs apart must come first."""
    name = re.sub(r"[^\w.+=-]", "_", Path((output or "").replace(TASK, "")).name).strip("._-")
    return name[:LONGEST_NAME] or (f"mpitrain-{verb}" if verb else "mpitrain")


def request_of(args: argparse.Namespace, command: Sequence[str]) -> JobRequest:
    words = mpitrain_words(command)
    verb = words[0] if words else None
    output = output_of(words)
    if args.grid and not (verb == "train" and output and command[-len(words) :] == words):
        raise InputError("--grid needs a `train` command with --out, the folder for its runs, and no shell around it")
    return JobRequest(
        command=without_output(command) if args.grid else command,
        name=default_name(verb, output) if args.name is None else args.name,
        continues=verb in CONTINUING and output not in (None, "-"),
        run=output if verb == "train" and "$" not in str(output) else None,  # Only a shell knows what $X is.
        nodes=args.nodes,
        ranks_per_node=args.ranks_per_node,
        cpus_per_rank=args.cpus_per_rank,
        gpus_per_node=args.gpus_per_node,
        mem=args.mem,
        time=args.time,
        partition=args.partition,
        account=args.account,
        array=args.array,
        grid=grid_points(args.grid, str(output)) if args.grid else (),
        after=[job.strip() for jobs in args.after for job in re.split("[,:]", jobs)],
        launcher=args.launcher,
        sbatch=[option if option.startswith("-") else f"--{option}" for option in args.sbatch],
    )


def check_array(request: JobRequest) -> None:
    output = output_of(mpitrain_words(request.command))
    spec = request.array_spec
    if output in (None, "-"):
        return
    if spec is None:
        if TASK in str(output):
            raise InputError(f"{TASK} in {output} stands for the index of an array's task, but there is no --array")
        return
    is_one_at_a_time = len(tasks_of(spec)) == 1 or spec.endswith("%1")  # Such tasks continue each other's work.
    shell_knows_task = request.command[0] != sys.executable and "SLURM_ARRAY_TASK_ID" in " ".join(request.command)
    is_literal = "SLURM_ARRAY_TASK_ID" in str(output) and not shell_knows_task
    if is_literal or not (TASK in str(output) or shell_knows_task or is_one_at_a_time):
        raise InputError(f"all tasks of the array would write {output}; put {TASK} in it, which stands for the index")


def check_command(words: Sequence[str], request: JobRequest) -> list[str]:
    """Refuses what cannot work, and returns warnings."""
    args = parse(words)
    if not hasattr(args, "set"):
        return []
    recipe = getattr(args, "recipe", None)
    is_yet_to_be_made = recipe and request.waits and not Path(recipe).exists()
    changes = over_recipe(None if is_yet_to_be_made else recipe, options.changes(args))
    if preset := changes.get("train.preset"):
        preset_named(preset)
    axes = {axis: changes.get(f"layout.{axis}", 1) for axis in ("tp", "cp", "pp")}
    if (ep := changes.get("layout.ep", 1)) > 1:  # It may span the context ranks.
        axes["ep"] = ep // math.gcd(ep, axes["cp"])
    if words[0] != "plan" and request.ranks and request.ranks % math.prod(axes.values()):
        product = " x ".join(f"{axis} {size}" for axis, size in axes.items())
        raise InputError(f"{product} does not divide the job's {request.ranks} rank(s); see --nodes, --ranks-per-node")
    missing = [path for path in changes.get("data.corpora", ()) if not (request.waits or Path(path).exists())]
    return [f"there is no {path} yet. If another job makes it, name that job with --after." for path in missing]


def check_grid(request: JobRequest) -> None:
    if not request.grid:
        return
    given = options.changes(parse([*mpitrain_words(request.command), f"--out={request.run}"]))
    if both := given.keys() & request.grid[0].settings:
        raise InputError(f"the command sets {min(both)}, and so does --grid; leave it out of the command")


def commands_of(request: JobRequest) -> Iterator[list[str]]:
    """The words after `mpitrain`: for each run of a grid, or for the first tasks of an array."""
    words = request.command[len(OUR_PROGRAM) :]
    if request.grid:
        return ([*words, *point.arguments()] for point in request.grid)
    tasks: Sequence[int | None] = tasks_of(request.array_spec) if request.array_spec else [None]
    return ([for_task(word, task) for word in words] for task in tasks[:CHECKED_TASKS])


def check(request: JobRequest, is_ours: bool, console: Console) -> None:
    """Finds a slip now, and not after hours in the queue. A wrapper's command may see other files."""
    check_array(request)
    check_grid(request)
    if not is_ours:
        return
    warnings = [warning for words in commands_of(request) for warning in check_command(words, request)]
    for warning in dict.fromkeys(warnings):
        console.say(f"WARNING: {warning}")


def run(args: argparse.Namespace) -> None:
    console = Console(True)
    given = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not given:
        raise InputError("give the command after --, as in: mpitrain submit --nodes 2 -- train --data c.h5 --out run")
    if given[0] in COMMANDS:
        given = ["mpitrain", *given]
    is_ours = given[0] == "mpitrain"
    request = request_of(args, [*OUR_PROGRAM, *given[1:]] if is_ours else given)
    script = write_script(request, Path.cwd())
    try:
        check(request, is_ours, console)
    except InputError as error:
        if not args.dry_run:
            raise
        console.say(f"WARNING: this job would fail: {error}")
    if args.dry_run:
        sys.stdout.buffer.write(script.encode())
    else:
        print(submit(request, script, Path.cwd(), console))
