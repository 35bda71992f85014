import os
import time

import msgspec
from msgspec.structs import replace

from spwn_env.changes import expander
from spwn_env.model import migrations
from spwn_env.model.record import Record, Request
from spwn_env.model.spec import Mount, Spec


def test_a_better_reading_of_the_same_files_is_no_change(checkout):
    checkout.devcontainer(runArgs=["--tmpfs=/t:exec", "-u=dev"], containerEnv={"a.b": "1"})
    loaded = checkout.env_toml('workspace = "bind"').load()
    new = loaded.spec
    old = replace(
        new,
        edition=0,
        container_user=None,
        other_folders=(),
        mounts=(Mount("", "/t", kind="tmpfs"),),
    )

    old = msgspec.json.decode(msgspec.json.encode(old), type=Spec)  # as a record gives it

    def explained(spec, fingerprints=None):
        record = Record(id="one", request=Request("/"), created=time.time() + 5, spec=spec)
        record.fingerprints = {"image": "a"}
        fingerprints = fingerprints or {"image": "a"}
        return migrations.explains_change(record, new, fingerprints, loaded.sources, expander)

    assert explained(old)
    assert explained(replace(old, env={}))
    assert not explained(replace(old, image="other"))
    assert not explained(old, {"image": "b"})
    assert not explained(replace(old, edition=new.edition))

    os.utime(new.devcontainer, (time.time() + 60,) * 2)
    assert explained(old)
    assert not explained(replace(old, env={}))
