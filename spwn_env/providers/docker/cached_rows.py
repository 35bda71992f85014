"""What a cached setup puts in the services' volumes, such as a migration's and a seed's rows.

Only a session that has no data yet gives it to the cache, or takes it from there.
"""

from spwn_env.providers.docker import copying, volumes
from spwn_env.providers.docker.container import Container
from spwn_env.providers.docker.copying import Job
from spwn_env.providers.docker.snapshots import Snapshot

_PART = "part"  # for State.rows_key: a copy was under way


class CachedRows:
    def __init__(self, own: Container) -> None:
        self._own, self._engine, self._session = own, own.engine, own.session

    def are_its_own(self) -> bool:
        session = self._session
        if not session.spec.service_models or session.state.rows_key == _PART:
            return False
        return bool(volumes.of_data(self._engine, session))

    def can_use(self, snapshot: Snapshot) -> bool:
        """A volume that was pruned would come back empty."""
        if not self._session.spec.service_models or self.are_its_own():
            return True
        keys = snapshot.about.rows if snapshot.about else None
        paths = (f"/volumes/{snapshot.volume(key)}" for key in keys or ())
        return keys is not None and all(self._engine.api("GET", path) for path in paths)

    def save(self, snapshot: Snapshot, image: str) -> tuple[tuple[str, ...] | None, int]:
        """Returns the volumes' keys, and their size."""
        engine, session = self._engine, self._session
        if not session.spec.service_models or "services" in session.state.failures:
            return None, 0
        from spwn_env.providers.docker import services

        data = services.stop_those_with_data(engine, session)  # so no session has to recover it
        jobs = [
            Job(copying.volume(name), copying.volume(snapshot.add_volume(engine, key)))
            for key, name in data.items()
        ]
        return tuple(data), copying.copy(self._own, image, jobs)

    def restore(self, snapshot: Snapshot, image: str) -> bool:
        """False if the session keeps data that another setup than this one has made."""
        engine, session, state = self._engine, self._session, self._session.state
        if self.are_its_own():
            was, state.rows_key = state.rows_key, snapshot.key
            return was in ("", snapshot.key)
        if keys := snapshot.about and snapshot.about.rows:
            state.rows_key = _PART
            session.save()
            jobs = [
                Job(
                    copying.volume(snapshot.volume(key)),
                    copying.volume(volumes.ensure(engine, session, key)),
                )
                for key in keys
            ]
            copying.copy(self._own, image, jobs)
            state.rows_key = snapshot.key
            session.save()
        return True
