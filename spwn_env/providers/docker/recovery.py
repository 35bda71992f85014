"""A container carries a copy of its session's record, for when the state folder loses it."""

from binascii import a2b_base64

from spwn_env.model.session import Session
from spwn_env.providers.docker import container
from spwn_env.providers.docker.engine import Engine


def read_label(session: Session, engine: Engine | None = None) -> bool:
    """Set `session.record` from its container, if there is one."""
    found = container.find(engine or Engine.current(), session, session.name)
    label = found["Config"]["Labels"].get(container.RECORD_LABEL, "none") if found else "none"
    return label != "none" and session.adopt(a2b_base64(label))
