from tests.ccl.conftest import build, rig, standin_client

__all__ = ["build", "rig", "standin_client"]
