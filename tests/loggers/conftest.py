import pytest


@pytest.fixture(autouse=True)
def with_trackers_offline(monkeypatch, tmp_path_factory):
    home = str(tmp_path_factory.getbasetemp() / "wandb_home")
    variables = dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), home)
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    for name, value in (variables | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)
