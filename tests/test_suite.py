import pytest

from tests.launch import ROOT

SAMPLE = ["tests/test_console.py", "tests/storage/test_storage.py", "tests/comm/test_placement.py"]


@pytest.mark.slow
def test_the_tests_of_one_rank_also_pass_under_a_launcher(launch):
    """jobs/test.sbatch runs them so. These files mix them with tests of all ranks."""
    done = launch.python(2, "-m", "pytest", "-q", "-p", "no:cacheprovider", *SAMPLE, cwd=ROOT)
    assert done.stdout.count(" passed") == 1
