import pytest

from tests.end_to_end.installing.environments import RELEASE, ROOT, run


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The release's source, from this clone's history."""
    folder = tmp_path_factory.mktemp("released")
    run("git", "archive", "--output", folder / "source.tar", RELEASE, cwd=ROOT)
    run("tar", "-xf", "source.tar", cwd=folder)
    return folder
