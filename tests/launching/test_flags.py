"""The flags and variables of horovodrun and bfrun."""

import json
import re

import pytest

from shoal.runtime.base.settings import Settings, read_settings

PRINT_SETTINGS = """
    import msgspec
    from shoal.runtime.base.settings import read_settings
    print(msgspec.json.encode(read_settings(os.environ)).decode())
"""
CONFIG = """\
\ufeff# From the old cluster\r
controller: gloo\r
params:\r
\tfusion_threshold_mb: 32\r
\tcycle_time_ms: 10\r
\tmin_np: 1\r
\thierarchical_allreduce: false\r
autotune:\r
    enabled: true\r
    log_file: -x.txt\r
timeline:\r
stall_check:\r
    enabled: yes\r
    warning_time_seconds: 120\r
    shutdown_time_seconds: 240\r
logging:\r
    level: INFO\r
    with_timestamp: true\r
"""


def test_flags_without_a_meaning_get_one_line_each(jobs):
    flags = "--cycle-time-ms 3.5 --no-autotune --blacklist-cooldown-range 1 9 --use-infiniband"
    flags += " --extra-mpi-flags=-q --disable-cache --slots 2 --gloo --tcp"
    job = jobs.start("launch", "-np", "1", *flags.split(), "printenv", "NCCL_IB_DISABLE").succeed()
    assert job.lines(0) == ["1"]
    noticed = [
        re.fullmatch(r"shoal: (\S+) has no effect: .+", line) for line in job.stderr.splitlines()
    ]
    assert [match[1] for match in noticed] == [
        *("--cycle-time-ms", "--no-autotune", "--use-infiniband", "--disable-cache"),
        *("--mpi-args", "--blacklist-cooldown-range"),
    ]


@pytest.mark.parametrize(
    "start",
    [
        "launch -np 1 --",
        "launch --num-p 1 --log-l info --tc",
        "shoal launch --num-proc=1 --blacklist 1 9 -p22",
        "shoal launch -n 1 --cycle echo --prefix echo -H localhost A=1",
    ],
)
def test_all_that_follows_the_command_belongs_to_it(jobs, start):
    words = "--log x --m -h --version -- -np 3 --s=1 --=x -pre --"
    job = jobs.start(*f"{start} echo {words}".split()).succeed()
    assert job.lines(0) == [words]


def test_an_ambiguous_flag_before_the_command_is_refused(jobs):
    job = jobs.start("launch", "-np", "1", "--log", "x", "true")
    assert job.wait() == 2
    assert "ambiguous option: --log" in job.stderr


def test_flags_override_the_config_file_which_overrides_variables(jobs):
    (jobs.folder / "config.yaml").write_text(CONFIG, newline="")
    flags = ["--stall-check-warning-time-seconds", "7", "--config-file", "config.yaml"]
    variables = {"HOROVOD_FUSION_THRESHOLD": "5", "BLUEFOG_START_TIMEOUT": "99"}
    job = jobs.launch(1, PRINT_SETTINGS, *flags, env=variables).succeed()
    settings = json.loads(job.lines(0)[0])
    assert (settings["stall_warning"], settings["stall_limit"]) == (7, 240)
    assert (settings["fusion_bytes"], settings["start_timeout"]) == (32 << 20, 99)
    assert "--autotune-log-file has no effect" in job.stderr
    assert "min_np in config.yaml has no effect" in job.stderr


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("params:\n  fusion_treshold_mb: 1", "params has no setting 'fusion_treshold_mb'"),
        ("parms:\n  x: 1", "'parms' is not one of"),
        ("params: 3", "must hold 'key: value' lines"),
        (
            "params:\n  fusion_threshold_mb: -1",
            "config.yaml: params.fusion_threshold_mb: '-1' is not a number of zero or more",
        ),
        ("logging:\n  level: loud", "config.yaml: logging.level: 'loud' is not one of"),
        ("stall_check:\n  enabled: maybe", "stall_check.enabled: 'maybe' is not true or false"),
        ("timeline:\n  filename: [a]", "config.yaml: timeline.filename: it takes a single value"),
        ("timeline:\n  filename: /dev/null/a", "config.yaml: timeline.filename: cannot write"),
        ("params:\n  a: 2026-13-45", "config.yaml is not valid YAML: month must be"),
        ("a: [", "config.yaml, line 1 is not valid YAML"),
        ("controller: ssh", "not gloo or mpi"),
    ],
)
def test_a_bad_config_file_is_refused(jobs, config, message):
    (jobs.folder / "config.yaml").write_text(config)
    job = jobs.start("launch", "-np", "1", "--config-file", "config.yaml", "touch", "started")
    assert job.wait() == 2
    assert message in job.stderr.splitlines()[-1]
    assert not (jobs.folder / "started").exists()


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--log-level", "loud", "'loud' is not one of trace, debug"),
        ("--start-timeout", "0", "it must be above zero"),
        ("--max-restarts", "0.5", "'0.5' is not a whole number"),
        ("--mpi-args", "-x 'A", "no closing quotation"),
        ("--timeline-filename", "", "it is empty"),
        ("--join", "", "it is empty"),
        ("--host-discovery-script", "", "it is empty"),
        ("--timeline-filename", "file/rank", "cannot write file/rank0.json: Not a directory"),
        ("--timeline-filename", "folder.json", "cannot write folder.json: Is a directory"),
        ("--timeline-filename", "/proc/rank", "cannot write /proc/rank0.json"),
        ("--timeline-filename", "x" * 300, "File name too long"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_value_is_refused_by_the_name_of_its_flag(jobs, flag, value, message):
    (jobs.folder / "file").touch()
    (jobs.folder / "folder.json").mkdir()
    job = jobs.start("launch", "-np", "1", f"{flag}={value}", "touch", "started")
    assert job.wait() == 2
    _usage, error = job.stderr.splitlines()
    assert flag in error
    assert message in error
    assert "SHOAL_" not in error
    assert not (jobs.folder / "started").exists()


def test_variables():
    variables = {
        "HOROVOD_STALL_CHECK_DISABLE": "1",
        "BLUEFOG_LOG_LEVEL": "ERROR",
        "SHOAL_ENGINE": "",
    }
    variables |= {"SHOAL_FUSION_THRESHOLD": "8", "HOROVOD_FUSION_THRESHOLD": "9"}
    expected = Settings(stall_warning=0, hang_timeout=0, log_level=40, fusion_bytes=8)
    assert read_settings(variables) == expected
    with pytest.raises(ValueError, match="HOROVOD_START_TIMEOUT: 'soon' is not a number"):
        read_settings({"HOROVOD_START_TIMEOUT": "soon"})


def test_output_files_and_timestamps(jobs):
    flags = ["--output-filename", "logs/a", "-prefix-timestamp", "--show-ranks", "0"]
    job = jobs.start("launch", "-np", "11", *flags, "sh", "-c", "echo $RANK; echo e >&2").succeed()
    assert re.fullmatch(r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}\[0\]<stdout>:0\n", job.stdout)
    assert (jobs.folder / "logs/a/rank.07/stdout").read_text() == "7\n"
    assert (jobs.folder / "logs/a/rank.10/stderr").read_text() == "e\n"


def test_version_and_check_build(jobs):
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", jobs.start("launch", "-v").succeed().stdout)
    assert "[X] Gloo\n[X] MPI\n" in jobs.start("launch", "--check-build").succeed().stdout
