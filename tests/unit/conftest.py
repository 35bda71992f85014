from tests.support.checkout import checkout  # noqa: F401
from tests.support.memory import bare_host, world  # noqa: F401
