"""What a supervisor is made of."""

from abc import ABC, abstractmethod
from typing import NoReturn


class Duty(ABC):
    """One of a supervisor's jobs. `server.duties` says which a session has."""

    @abstractmethod
    def run(self) -> NoReturn:
        """Called in a thread of its own. If it raises, the supervisor ends and is replaced."""

    @abstractmethod
    def attend(self, token: str) -> None:
        """The pane of this token has opened, or was open when we started. It may be told twice."""

    @abstractmethod
    def is_needed(self) -> bool:
        """The supervisor exits once no duty has been needed for a while."""
