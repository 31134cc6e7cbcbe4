"""The example's manifest, against the schemas that kubernetes-validate ships."""

import argparse

import kubernetes_validate
import pytest
import yaml

from shoal.launcher.cli import launch, standalone
from shoal.launcher.jobs import key_file
from support.jobs import CHECKOUT

MANIFEST = (CHECKOUT / "examples/kubernetes.yaml").read_text()
_, DEPLOYMENT, JOB = yaml.safe_load_all(MANIFEST)
# The first in which a Job's podFailurePolicy is stable.
VERSION = "1.31"


def validate(text):
    for document in yaml.safe_load_all(text):
        kubernetes_validate.validate(document, VERSION, strict=True)


def mounted_at(pod, path):
    mounts = pod["containers"][0]["volumeMounts"]
    (name,) = [mount["name"] for mount in mounts if mount["mountPath"] == path]
    return next(volume for volume in pod["volumes"] if volume["name"] == name)


def test_the_manifest_fits_the_schema():
    validate(MANIFEST)


@pytest.mark.parametrize("field", ["ports", "fsGroup", "sizeLimit"])
def test_a_misspelt_field_does_not(field):
    with pytest.raises(kubernetes_validate.ValidationError, match=f"'{field}x' was unexpected"):
        validate(MANIFEST.replace(f"{field}:", f"{field}x:"))


@pytest.mark.parametrize(
    ("workload", "module", "skipped"), [(DEPLOYMENT, standalone, 2), (JOB, launch, 1)]
)
def test_each_pod_has_flags_that_exist_and_a_key_that_any_user_can_use(
    tmp_path, workload, module, skipped
):
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    module.add_arguments(parser := argparse.ArgumentParser())
    assert parser.parse_args(container["command"][skipped:]).key_file == "/secret/key"
    assert container["envFrom"] == [{"secretRef": {"name": "train-storage"}}]

    mode = mounted_at(pod, "/secret")["secret"]["defaultMode"]
    assert pod["securityContext"]["fsGroup"]
    assert mode & 0o040
    (key := tmp_path / "key").write_text("k" * 64)
    key.chmod(mode)
    key_file.read_keys(str(key))


def test_nodes_have_shared_memory_and_run_again_after_a_stop():
    assert mounted_at(JOB["spec"]["template"]["spec"], "/dev/shm")["emptyDir"]["medium"] == "Memory"
    rule = JOB["spec"]["podFailurePolicy"]["rules"][0]
    assert (rule["action"], rule["onExitCodes"]["values"]) == ("Ignore", [74, 75])
