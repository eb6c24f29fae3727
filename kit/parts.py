"""What the kit runs. Where the CPU stands in for the card, the same commands run at small sizes."""

import sys
from dataclasses import dataclass
from pathlib import Path

CORPUS_FILES = [
    *(f"multi30k-tok/{split}.{language}" for split in ("train", "val", "test2016") for language in ("en", "de")),
    "wmt/train.en.gz",
    "wmt/train.de.gz",
]
CHECK_SECONDS = 280
"""For all the parts that time nothing. They run side by side, since most of their time goes to compilers."""
PRECISIONS = ("bfloat16", "float16", "float32")
SELF_CHECK = (
    "import cupy, mpitrain.kernels.cuda as c; cupy.cuda.set_allocator(None); c.CudaKernels('bfloat16').self_check()"
)
"""Without CuPy's pool, the sanitizer knows where each array ends."""
TESTS_RAN = r"\b\d+ passed"

Command = list[str | Path]


@dataclass(frozen=True)
class Part:
    name: str
    commands: list[Command]
    """They run in turn, until one fails."""
    seconds: float = CHECK_SECONDS
    timed: bool = False
    """It measures speed, so it has the machine to itself."""
    needs_card: bool = False
    probe: Command | None = None
    """If this fails, the host lacks a tool, and the part is unavailable rather than failed."""
    proof: str = ""
    """A pattern that its log must hold: pytest succeeds even if it skips every test."""


def python(*arguments: str | Path) -> Command:
    return [sys.executable, *arguments]


def pytest(*arguments: str | Path) -> Command:
    """Under mpiexec it would write in colour, which hides the proof."""
    plugins = ["-p", "pytest_timeout", "-p", "no:cacheprovider"]
    return python("-m", "pytest", "-q", *plugins, "--tb=short", "--color=no", *arguments)


def parts(work: Path, device: str) -> list[Part]:
    """Those that take longest come first. Commands run in the project's folder."""
    on_card, is_idle = device != "cpu", device == "idle"
    device = "cuda" if on_card else "cpu"
    two_ranks: Command = ["mpiexec", "-n", "2"]
    contract, training = "tests/kernels/test_contract.py", "tests/kernels/test_cuda_training.py"

    def tests(name: str, *selection: str, needs_card: bool = False) -> Part:
        return Part(name, [pytest("-m", "gpu", *selection)], needs_card=needs_card, proof=TESTS_RAN)

    def race(job: str, *flags: str) -> Command:
        folders: Command = ["--data", work / "data", "--work", work / job]
        small = [] if on_card else ["--pairs", "2000", "--pieces", "1000", "--batch-tokens", "128", "--steps", "1"]
        return python("benchmarks/gpu.py", job, "--device", device, *folders, *small, *flags, *["--alone"] * is_idle)

    def sanitizer(tool: str) -> Part:
        under: Command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        probe = under + python("-c", "import cupy; cupy.cuda.runtime.malloc(1)")
        return Part(tool, [under + python("-c", SELF_CHECK)], needs_card=True, probe=probe)

    host = [python("-m", "kit.requirements"), two_ranks + python("-m", "mpitrain", "doctor")]
    main_job = python("-m", "kit.main_job", work / "data" / "multi30k-tok", work / "main-job", "--device", device)
    main_job += ["--any-score"] * is_idle
    transports = two_ranks + pytest("-m", "gpu and ranks", "tests/comm")
    rounds = ["--rounds", "1"]
    return [
        Part("main-job", [main_job]),
        Part("host", [["nvidia-smi"], *host] if on_card and not is_idle else host),
        Part("warm-base", [race("base", "--warm-up")]),
        Part("warm-gpt2", [race("gpt2", "--warm-up")]),
        *(tests(f"kernels-{name}", contract, "-k", f"cuda-{name}", needs_card=True) for name in PRECISIONS),
        Part("kernels-cpu", [pytest(contract, "-k", "cpu and not threads")], proof=TESTS_RAN),
        tests("kernel-edges", "tests/kernels/test_cuda_kernels.py", needs_card=True),
        tests("reference", training, "-k", "reference"),
        tests("features", training, "-k", "feature"),
        tests("chat", training, "-k", "chat"),
        tests("8b-layer", training, "-k", "8b"),
        tests("resume", training, "-k", "resume or checkpoint"),
        tests("two-ranks-staged", training, "-k", "two_ranks and staged"),
        tests("two-ranks-direct", training, "-k", "two_ranks and (direct or nccl)", needs_card=True),
        Part("transports", [transports], needs_card=True, proof=TESTS_RAN),
        sanitizer("memcheck"),
        sanitizer("racecheck"),
        Part("race-base", [race("base", *rounds)], seconds=110, timed=True),
        Part("race-gpt2", [race("gpt2", *rounds)], seconds=100, timed=True),
        Part("kernel-speed", [python("benchmarks/gpu.py", "kernels")], seconds=25, timed=True, needs_card=True),
    ]
