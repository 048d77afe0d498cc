from importlib.util import find_spec

# The `serve` extra is not installed beside the oldest versions.
collect_ignore_glob = [] if all(map(find_spec, ("ray", "openai"))) else ["test_*.py"]
