import pytest


@pytest.fixture
def discovery(jobs):
    """Has the flags for a discovery script, and sets the shell code that it runs."""

    def run(code):
        (jobs.folder / "hosts.new").write_text(code)
        (jobs.folder / "hosts.new").replace(jobs.folder / "hosts.sh")

    run.flags = ["--host-discovery-script", "sh hosts.sh"]
    return run


@pytest.fixture
def on(lab, jobs):
    """Starts a command on one of the lab's hosts, and afterwards opens their firewalls."""
    yield lambda host, *command: jobs.start(*lab.on(host, *command))
    for host in ("head", "a", "b", "c"):
        lab.firewall(host, "")
    lab.wait_until_clean()
