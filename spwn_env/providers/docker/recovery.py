"""A container carries a copy of its session's record, for when the state folder loses it."""

from binascii import a2b_base64

from spwn_env import output
from spwn_env.providers.docker import container
from spwn_env.providers.docker.engine import Engine
from spwn_env.state import Session


def recover(session: Session, engine: Engine | None = None) -> bool:
    engine = engine or Engine.current()
    found = container.find(engine, session, session.name)
    label = found["Config"]["Labels"].get(container.RECORD_LABEL) if found else None
    if not label or not session.adopt(a2b_base64(label)):
        return False
    output.say(f"recovered the record of {session.id} from its container")
    session.save()
    return True
