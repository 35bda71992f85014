from tests.support.checkout import checkout  # noqa: F401
