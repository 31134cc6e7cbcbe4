import pytest


@pytest.fixture
def discovery(jobs):
    """Has the flags for a discovery script, and sets the shell code that it runs."""

    def run(code):
        (jobs.folder / "hosts.new").write_text(code)
        (jobs.folder / "hosts.new").replace(jobs.folder / "hosts.sh")

    run.flags = ["--host-discovery-script", "sh hosts.sh"]
    return run
