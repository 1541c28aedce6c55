from tests.devices.conftest import device  # noqa: F401
