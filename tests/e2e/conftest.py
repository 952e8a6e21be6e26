import pytest

pytest.register_assert_rewrite("harness", "in_transformers")
pytest_plugins = ["mock_hub"]
