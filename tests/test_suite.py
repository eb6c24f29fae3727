import pytest

from tests.launch import ROOT


@pytest.mark.slow
@pytest.mark.timeout(920)
def test_the_tests_of_one_rank_also_pass_under_a_launcher(launch):
    """Each runs on one rank alone there, so one that calls the whole world would wait in vain."""
    chosen = "not (ranks or slow or cluster or gpu)"
    done = launch.python(2, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", chosen, timeout=900, cwd=ROOT)
    assert done.stdout.count(" passed") == 2
